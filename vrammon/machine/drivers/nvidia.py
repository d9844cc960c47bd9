"""NVIDIA's own driver, through nvidia-smi, and CUDA's mask."""

import re
import time
from collections.abc import Callable, Sequence

from msgspec import structs

from vrammon.machine import pci
from vrammon.machine.drivers import masks, nvidia_output
from vrammon.machine.drivers.driver import Driver, Environment, Holdings
from vrammon.machine.drivers.masks import CUDA, Slot
from vrammon.machine.drivers.nvidia_output import App
from vrammon.machine.drivers.nvidia_streams import SLOW_START_S, QuietGaps, Streams
from vrammon.machine.files import Files, whole_number
from vrammon.machine.meminfo import read_host
from vrammon.machine.pci import Function
from vrammon.values.hardware import Card, Held, Measure, Partition, Reading
from vrammon.values.launches import Device
from vrammon.values.text import MIB, size_text

ORDER, PCI_ORDER = "CUDA_DEVICE_ORDER", "PCI_BUS_ID"
UNIFIED_DEVICES = (0x2E12, 0x2B00)  # GB10 and Jetson Thor
WAKE_S = 15.0  # how long a card that was woken on purpose is watched, whatever sysfs says
IDLE_BYTES = 200 * MIB  # above this the driver keeps video memory powered anyway
MOVED_BYTES = 64 * MIB
APPS_QUIET_S, APPS_LAST_RETRY_S = 30.0, 60.0  # each asking starts a program
ASLEEP = "it is asleep, and asking would wake it"
RESTING = "it is idle, and is not being asked so that it can fall asleep"
REMEDIES = (
    ("mismatch", "The driver was upgraded while it was in use. Reboot."),
    ("no answer", "Turn persistence mode on (`systemctl enable --now nvidia-persistenced`): starts are slow without."),
    ("permission", "A MIG instance may not read its card. Give the pod NVIDIA_MIG_MONITOR_DEVICES=all and SYS_ADMIN."),
    ("cannot start", "Install nvidia-smi, and put it on the PATH that vrammon has."),
    ("communicate", "Load NVIDIA's kernel module, and enable nvidia-persistenced so that /dev/nvidia* exist."),
    ("", "Check that `nvidia-smi` works as this user, and look in `dmesg` for Xid errors."),
)


class Nvidia(Driver):
    vendor, pci_vendor, module, masks = "nvidia", 0x10DE, "nvidia", (CUDA,)

    def __init__(self, files: Files, on_news: Callable[[], None] | None, period_s: float) -> None:
        super().__init__(files, on_news, period_s)
        self._stays = on_news is not None
        self._streams, self._gaps = Streams(files, period_s, on_news or (lambda: None)), QuietGaps()
        self._may_sleep: set[str] = set()
        self._woken_until = self._apps_due = self._apps_retry_s = 0.0
        self._apps: list[App] = []
        self._used_at_apps: dict[str, int] = {}

    def cards(self, functions: Sequence[Function]) -> list[Card]:
        """Until nvidia-smi says which cards a container has, its device nodes are the best guide."""
        names = self.files.listing("dev")
        minors = {whole_number(name.removeprefix("nvidia")) for name in names if name.startswith("nvidia")} - {None}
        self._may_sleep = {function.address for function in functions if self._can_sleep(function.address)}
        return [
            Card(
                id=function.address,
                vendor=self.vendor,
                name=f"NVIDIA GPU {function.device:04x}",
                unified=function.device in UNIFIED_DEVICES or None,
                evidence="its PCI id is that of a chip which works in host RAM" * (function.device in UNIFIED_DEVICES),
                partitions=(Partition(place),) if place in minors or len(minors) >= len(functions) else (),
            )
            for place, function in enumerate(functions)
        ]

    def _can_sleep(self, gpu: str) -> bool:
        """Ubuntu sets power/control to auto on every card, so that alone proves nothing."""
        power = self.files.text(f"proc/driver/nvidia/gpus/{gpu}/power") or ""
        return pci.may_sleep(self.files, gpu) and bool(re.search(r"Runtime D3 status:\s*Enabled", power))

    def read(self, card: Card) -> Reading:
        if time.monotonic() >= self._woken_until and pci.is_asleep(self.files, card.id):
            return Reading(card=card, at=time.monotonic(), state="asleep", cause=ASLEEP, expected_gap=True)
        return Reading(card=card, at=time.monotonic())

    def complete(self, cards: list[Card], readings: dict[str, Reading]) -> list[Card]:
        answers, now = self._streams.answers, time.monotonic()
        awake = frozenset(card.id for card in cards if card.id in readings and readings[card.id].state == "active")
        used = answers.used()
        idle = all(gpu in self._may_sleep and used.get(gpu, IDLE_BYTES) < IDLE_BYTES for gpu in awake)
        resting = self._stays and self._gaps.update(bool(awake), idle, now)
        self._streams.follow(frozenset() if resting else awake, frozenset(card.id for card in cards))
        described = answers.cards(cards)
        for card in described:
            if card.id in awake and resting:
                readings[card.id] = Reading(card=card, at=now, cause=RESTING, expected_gap=True)
            elif card.id in awake:
                readings[card.id] = answers.reading(card)
            elif card.id in readings:
                readings[card.id] = structs.replace(readings[card.id], card=card)
        return described

    def wait_for_answers(self, patience_s: float) -> bool:
        return self._streams.wait(patience_s)

    def expect_use(self, *, wake: bool) -> None:
        self._gaps.interrupt()
        if wake:
            self._woken_until = time.monotonic() + WAKE_S

    def close(self) -> None:
        self._streams.close()

    def add_holders(self, cards: Sequence[Card], holdings: Holdings) -> dict[int, str]:
        used, before = self._streams.answers.used(), self._used_at_apps
        if host := any(card.unified for card in cards) and read_host(self.files):  # its row has no figures
            used |= {card.id: host.total - host.available for card in cards if card.unified and card.id in used}
        moved = any(abs(size - before.get(gpu, -MOVED_BYTES)) >= MOVED_BYTES for gpu, size in used.items())
        if not used:
            self._apps = []
        elif time.monotonic() >= self._apps_due or (moved and self._stays and not self._apps_retry_s):
            self._used_at_apps = used
            self._ask_for_apps(set(used))
        if self._apps_retry_s:
            raise OSError("nvidia-smi failed or gave no answer")
        for app in self._apps:
            held = holdings.setdefault(app.pid, {})
            earlier = held.get(app.gpu, Held(0)).vram  # one row for each MIG instance
            held[app.gpu] = Held(None if app.bytes is None or earlier is None else earlier + app.bytes)
        return {app.pid: app.name for app in self._apps}

    def _ask_for_apps(self, gpus: set[str]) -> None:
        apps, failed = list[App](), False
        for group in self._streams.groups(gpus):
            with self._streams.start(nvidia_output.APPS_QUERY, group) as run:
                found = nvidia_output.parse_apps(run.lines(lambda: SLOW_START_S))
                apps, failed = apps + found, failed or not (found or run.status == 0)
        self._apps = apps
        self._apps_retry_s = min(max(2.0, self._apps_retry_s * 2), APPS_LAST_RETRY_S) if failed else 0.0
        self._apps_due = time.monotonic() + (self._apps_retry_s if failed and self._stays else APPS_QUIET_S)

    @staticmethod
    def visible(cards: Sequence[Card], environment: Environment) -> list[Device]:
        slots, mask = masks.slots_of(cards), environment.get(CUDA)
        return masks.devices_at(slots, range(len(slots)) if mask is None else _cuda_mask(mask, slots))

    @staticmethod
    def mask(devices: Sequence[Device], every_card: Sequence[Card], environment: Environment) -> dict[str, str]:
        in_doubt = Nvidia.doubt([card for card in every_card if card.vendor == Nvidia.vendor], environment)
        return {CUDA: masks.indices(devices)} | ({} if in_doubt else {ORDER: PCI_ORDER})

    @staticmethod
    def remarks(cards: Sequence[Card], environment: Environment) -> list[str]:
        differ = f"These NVIDIA cards differ, and indices here follow PCI order; set {ORDER}={PCI_ORDER}."
        return [Nvidia.doubt(cards, environment) or differ] if _order_is_open(cards, environment) else []

    @staticmethod
    def doubt(cards: Sequence[Card], environment: Environment) -> str | None:
        mask, slots = environment.get(CUDA, "").strip(), masks.slots_of(cards)
        if _order_is_open(cards, environment) and mask[:1].isdigit() and len(_cuda_mask(mask, slots)) < len(slots):
            return (
                f"These NVIDIA cards differ and CUDA puts its fastest first, so it is not known which {CUDA}={mask} "
                f"means. Set {ORDER}={PCI_ORDER}, or use UUIDs."
            )
        return None

    @staticmethod
    def explain(gpu: Measure) -> list[str]:
        if gpu.card.unified:
            return ["nvidia-smi shows no figures, because this GPU's memory is the host's. vrammon reads meminfo."]
        kept = size_text(gpu.driver_bytes)
        return [f"nvidia-smi's memory.used leaves out {kept} that the driver reserves. vrammon counts it as used."]

    @staticmethod
    def remedy(gpu: Measure) -> str:
        return next(remedy for sign, remedy in REMEDIES if sign in (gpu.cause or "").lower())


def _order_is_open(cards: Sequence[Card], environment: Environment) -> bool:
    return len({card.name for card in cards if card.partitions}) > 1 and environment.get(ORDER) != PCI_ORDER


def _cuda_mask(mask: str, slots: Sequence[Slot]) -> list[int]:
    """Stops at the first invalid item; a repeat hides every device (NVIDIA's guide, and PyTorch's parser)."""
    if mask.startswith("MIG-"):  # a process gets one instance, and nvidia-smi's rows do not say of which card
        return [place for place, (card, _) in enumerate(slots) if card.mig][:1]

    def resolve(item: str) -> int | None:
        if mask.startswith("GPU-"):
            matches = masks.with_prefix(item.strip(), slots) if item.strip().startswith("GPU-") else []
            return matches[0] if len(matches) == 1 else None
        number = re.match(r"\s*([+-]?[0-9]{1,9})", item)
        return int(number[1]) if number else None

    places = masks.until_invalid(mask, resolve, len(slots))
    return places if len(set(places)) == len(places) else []
