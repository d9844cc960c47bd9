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
from vrammon.machine.files import Files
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
MPS_SERVER = "nvidia-cuda-mps-server"  # the one process of a card in exclusive mode, through which many may use it
CONTAINER_MARKS = (".dockerenv", "run/.containerenv", "run/systemd/container", "run/secrets/kubernetes.io")
IN_A_MIG_POD = "A MIG instance may not read its card. Give the pod NVIDIA_MIG_MONITOR_DEVICES=all and SYS_ADMIN."
IF_LOST = "Look in `dmesg` for Xid or RmInitAdapter errors. A card that has fallen off the bus needs a reboot."
REMEDIES = (
    ("mismatch", "The driver was upgraded while it was in use. Reboot."),
    ("no answer in", "Turn persistence mode on, or starts are slow: `systemctl enable --now nvidia-persistenced`."),
    ("permissions]", IN_A_MIG_POD),
    ("permissions", "Add this user to the group that owns /dev/nvidia*."),
    ("cannot start", "Install nvidia-smi, and put it on the PATH that vrammon has."),
    ("libnvidia-ml", "Install the driver's libnvidia-ml. A container needs `utility` in NVIDIA_DRIVER_CAPABILITIES."),
    ("communicate", "Load NVIDIA's kernel module, and enable nvidia-persistenced so that /dev/nvidia* exist."),
    ("nvml: unknown error", "A container can lose its devices at `systemctl daemon-reload`. Start it anew."),
    ("n/a", "If this GPU works in the host's RAM, set `unified: true` for it under `gpus`. Else try another driver."),
)


class Nvidia(Driver):
    vendor, pci_vendor, module, masks = "nvidia", 0x10DE, "nvidia", (CUDA,)

    def __init__(self, files: Files, on_news: Callable[[], None] | None, period_s: float) -> None:
        super().__init__(files, on_news, period_s)
        self._stays = on_news is not None
        self._streams = Streams(files, period_s, on_news or (lambda: None))
        self._gaps: dict[str, QuietGaps] = {}  # for the cards that can sleep
        self._some_are_withheld = False
        self._woken_until = self._apps_due = self._apps_retry_s = 0.0
        self._apps: list[App] = []
        self._used_at_apps: dict[str, int] = {}

    def cards(self, functions: Sequence[Function]) -> list[Card]:
        """Until nvidia-smi says which cards a container has, its device nodes are the best guide."""
        nodes = [name for name in self.files.listing("dev") if re.fullmatch("nvidia[0-9]+", name)]
        # A job's cgroup leaves the nodes there, and denies them. A host makes its nodes when they are first needed.
        self._some_are_withheld = sum(self.files.permitted(f"dev/{node}") for node in nodes) < len(functions)
        nodes_tell = bool(nodes) or any(map(self.files.exists, CONTAINER_MARKS))
        sleepers = (function.address for function in functions if self._stays and self._can_sleep(function.address))
        self._gaps = {gpu: self._gaps.get(gpu) or QuietGaps() for gpu in sleepers}
        cards = []
        for place, function in enumerate(functions):
            has_node = f"nvidia{place}" in nodes or len(nodes) >= len(functions)
            unified = function.device in UNIFIED_DEVICES or None
            card = Card(
                id=function.address,
                vendor=self.vendor,
                name=pci.product_name(self.files, function) or f"NVIDIA GPU {function.device:04x}",
                device=function.device,
                unified=unified,
                evidence="its PCI id is a unified chip's" if unified else "nvidia-smi has not shown its memory",
                partitions=(Partition(place),) if has_node else (),
                withheld=nodes_tell and not has_node,
            )
            cards.append(card)
        return cards

    def _can_sleep(self, gpu: str) -> bool:
        """Ubuntu sets power/control to auto on every card, so that alone proves nothing."""
        power = self.files.text(f"proc/driver/nvidia/gpus/{gpu}/power") if pci.may_sleep(self.files, gpu) else None
        return bool(re.search(r"Runtime D3 status:\s*Enabled", power or ""))

    def read(self, card: Card) -> Reading:
        if time.monotonic() >= self._woken_until and pci.is_asleep(self.files, card.id):
            return Reading(card=card, at=time.monotonic(), state="asleep", cause=ASLEEP, expected_gap=True)
        return Reading(card=card, at=time.monotonic())

    def complete(self, cards: list[Card], readings: dict[str, Reading]) -> list[Card]:
        answers, now = self._streams.answers, time.monotonic()
        awake = frozenset(card.id for card in cards if card.id in readings and readings[card.id].state == "active")
        used = answers.used()
        resting = {
            gpu
            for gpu, gaps in self._gaps.items()
            if gaps.update(gpu in awake, used.get(gpu, IDLE_BYTES) < IDLE_BYTES, now)
        }
        self._streams.follow(awake - resting, frozenset(card.id for card in cards))
        with_mps = {app.gpu for app in self._apps if app.name == MPS_SERVER}
        described = [
            structs.replace(card, sharing="shared") if card.id in with_mps and card.sharing == "exclusive" else card
            for card in answers.cards(cards, self._some_are_withheld)
        ]
        for card in described:
            if card.id in resting:
                readings[card.id] = Reading(card=card, at=now, cause=RESTING, expected_gap=True)
            elif card.id in awake:
                readings[card.id] = answers.reading(card)
            elif card.id in readings:
                readings[card.id] = structs.replace(readings[card.id], card=card)
        return described

    def wait_for_answers(self, patience_s: float) -> bool:
        return self._streams.wait(patience_s)

    def expect_use(self, *, wake: bool) -> None:
        for gaps in self._gaps.values():
            gaps.interrupt()
        if wake:
            self._woken_until = time.monotonic() + WAKE_S

    def close(self) -> None:
        self._streams.close()

    def add_holders(self, cards: Sequence[Card], holdings: Holdings) -> dict[int, str]:
        used, before = self._streams.answers.used(), self._used_at_apps
        if host := any(card.unified for card in cards) and read_host(self.files):  # its row has no figures
            used |= {card.id: host.total - host.available for card in cards if card.unified and card.id in used}
        moved = any(abs(size - before.get(gpu, 0)) >= MOVED_BYTES for gpu, size in used.items())
        is_outdated = used.keys() != before.keys() or (moved and not self._apps_retry_s)
        if not used:
            self._apps, self._used_at_apps, self._apps_retry_s = [], {}, 0.0
        elif time.monotonic() >= self._apps_due or (is_outdated and self._stays):
            self._used_at_apps = used
            self._ask_for_apps(set(used))
        for app in self._apps:
            held = holdings.setdefault(app.pid, {})
            earlier = held.get(app.gpu, Held(0)).vram  # one row for each MIG instance
            held[app.gpu] = Held(None if app.bytes is None or earlier is None else earlier + app.bytes)
        if self._apps_retry_s:
            raise OSError("nvidia-smi failed or gave no answer")
        return {app.pid: app.name for app in self._apps}

    def _ask_for_apps(self, gpus: set[str]) -> None:
        apps, failed, groups = list[App](), False, self._streams.groups(gpus)
        while groups:
            group = groups.pop()
            with self._streams.start(nvidia_output.APPS_QUERY, group) as run:
                found = nvidia_output.parse_apps(run.lines(lambda: SLOW_START_S))
            if run.status and len(group) > 1:  # a card was lost, and the stream may not have shown it yet
                groups += [frozenset([gpu]) for gpu in group]
            else:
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
        cards = [card for card in every_card if card.vendor == Nvidia.vendor]
        if environment.get(CUDA, "").startswith("MIG-"):  # a number would mean its card's first instance
            return {CUDA: environment[CUDA]}
        if Nvidia.doubt(cards, environment):  # so the numbers stay in the order that the inherited ones are in
            return {CUDA: masks.indices(devices)}
        # It is not known whether CUDA gives a lost card a number.
        lost = [place for place, (card, _) in enumerate(masks.slots_of(cards)) if card.lost]
        is_after_a_loss = any(device.mask_index > place for device in devices for place in lost)
        by_uuid = is_after_a_loss and all(device.uuid for device in devices)
        mask = ",".join(device.uuid or "" for device in devices) if by_uuid else masks.indices(devices)
        return {CUDA: mask, ORDER: PCI_ORDER}

    @staticmethod
    def remarks(cards: Sequence[Card], environment: Environment) -> list[str]:
        differ = f"These NVIDIA cards differ, and indices here follow PCI order; set {ORDER}={PCI_ORDER}."
        return [Nvidia.doubt(cards, environment) or differ] if _order_is_open(cards, environment) else []

    @staticmethod
    def doubt(cards: Sequence[Card], environment: Environment) -> str | None:
        mask, slots = environment.get(CUDA, "").strip(), masks.slots_of(cards)
        is_numeric = not mask.startswith(("GPU-", "MIG-"))
        if _order_is_open(cards, environment) and is_numeric and 0 < len(_cuda_mask(mask, slots)) < len(slots):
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
        note = f"nvidia-smi's memory.used leaves out {kept} that the driver reserves. vrammon counts it as used."
        return [note] if gpu.driver_bytes else []

    @staticmethod
    def remedy(gpu: Measure) -> str:
        if gpu.card.lost:
            return IF_LOST
        if gpu.card.mig and "nvidia-smi shows" in (gpu.cause or ""):
            return IN_A_MIG_POD
        remedies = (remedy for sign, remedy in REMEDIES if sign in (gpu.cause or "").lower())
        return next(remedies, "Check that `nvidia-smi` works as this user, and look in `dmesg` for Xid errors.")


def _order_is_open(cards: Sequence[Card], environment: Environment) -> bool:
    """A card that has not answered has no name from nvidia-smi, so it is known by its PCI id alone."""
    slots = masks.slots_of(cards)
    ids, names = {card.device for card, _ in slots}, {card.name for card, part in slots if part.uuid}
    return (len(ids) > 1 or len(names) > 1) and environment.get(ORDER) != PCI_ORDER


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
