"""Intel's Arc cards on xe. The driver has no counter in sysfs, but the root of the dmem cgroup has one."""

import re
import time
from collections.abc import Sequence

from vrammon.machine import pci
from vrammon.machine.drivers import masks
from vrammon.machine.drivers.driver import Driver, Environment
from vrammon.machine.fdinfo import Client
from vrammon.machine.files import whole_number
from vrammon.machine.pci import Function
from vrammon.values.hardware import Card, Held, Measure, Partition, Pool, Reading
from vrammon.values.launches import Device

AFFINITY, PCI_ORDER = "ZE_AFFINITY_MASK", "ZE_ENABLE_PCI_ID_DEVICE_ORDER"
INTEGRATED = "0000:00:02."  # with its virtual functions


class Intel(Driver):
    vendor, pci_vendor, module, masks = "intel", 0x8086, "xe", (AFFINITY,)
    fdinfo_wakes_it = True  # xe_drm_client.c

    @classmethod
    def claims(cls, function: Function) -> bool:
        return super().claims(function) and cls.is_discrete(function)

    @classmethod
    def is_discrete(cls, function: Function) -> bool:
        return super().is_discrete(function) and not function.address.startswith(INTEGRATED)

    @classmethod
    def why_unclaimed(cls, function: Function) -> tuple[str, str] | None:
        problem = f"Intel's cards show their memory only on xe, and this one is on {function.driver or 'no driver'}."
        if function.address.startswith(INTEGRATED):
            return None
        # xe takes an Arc A card only when forced to (require_force_probe in xe_pci.c), and i915 must be told not to.
        options = f"i915.force_probe=!{function.device:04x} xe.force_probe={function.device:04x}"
        return problem, f"Bind it to xe. An Arc A card needs `{options}` on the kernel's command line for that."

    def cards(self, functions: Sequence[Function]) -> list[Card]:
        """Level Zero numbers the discrete cards first, by address, and those on i915 too."""
        by_address = [each.address for each in pci.display_functions(self.files) if self._is_in_level_zero(each)]
        partitions = {
            gpu: (Partition(ordinal, by_address=by_address.index(gpu)),)
            for ordinal, gpu in enumerate(gpu for gpu in by_address if not gpu.startswith(INTEGRATED))
        }
        return [
            Card(
                id=function.address,
                vendor=self.vendor,
                name=pci.product_name(self.files, function) or f"Intel GPU {function.device:04x}",
                unified=False,
                evidence="it is a card of its own, on the xe driver",
                partitions=partitions.get(function.address, ()),
                has_drm_clients=True,
            )
            for function in functions
        ]

    def _is_in_level_zero(self, function: Function) -> bool:
        nodes = (node for node in self.files.listing(f"{pci.DEVICES}/{function.address}/drm") if "render" in node)
        return function.driver in ("xe", "i915") and all(self.files.exists(f"dev/dri/{node}") for node in nodes)

    def read(self, card: Card) -> Reading:
        # Only the true root has dmem.capacity. In a container's cgroup, dmem.current is that container's alone.
        size, used = self._dmem("capacity", card), self._dmem("current", card)
        if size is None or used is None:
            return Reading(card=card, at=time.monotonic(), state="unreadable", cause="the dmem cgroup does not list it")
        asleep = pci.is_asleep(self.files, card.id)
        return Reading(card=card, at=time.monotonic(), state="asleep" if asleep else "active", vram=Pool(used, size))

    def _dmem(self, name: str, card: Card) -> int | None:
        text = self.files.text(f"sys/fs/cgroup/dmem.{name}") or ""
        regions = re.findall(rf"^drm/{re.escape(card.id)}/vram[0-9]* ([0-9]{{1,19}})$", text, re.MULTILINE)
        return sum(map(int, regions)) if regions else None

    @staticmethod
    def held_by(client: Client) -> Held | None:
        return Held((client.amount("vram0") or 0) + (client.amount("vram1") or 0))

    @staticmethod
    def visible(cards: Sequence[Card], environment: Environment) -> list[Device]:
        """The mask filters without reordering, skips what is out of range, and hides nothing when it is empty."""
        mask, devices = environment.get(AFFINITY, "").strip(), []
        named = {whole_number(item.strip().partition(".")[0]) for item in mask.split(",")}
        for card, part in masks.slots_of(cards):
            number = (part.by_address or 0) if environment.get(PCI_ORDER) == "1" else part.ordinal
            if not mask or number in named:
                index = len(named.intersection(range(number))) if mask else number
                devices.append(Device(gpu=card.id, vendor=card.vendor, index=index, mask_index=number))
        return devices

    @staticmethod
    def mask(devices: Sequence[Device], every_card: Sequence[Card], environment: Environment) -> dict[str, str]:
        return {AFFINITY: masks.indices(devices)}

    @staticmethod
    def explain(gpu: Measure) -> list[str]:
        return ["Its figures are those of the dmem cgroup's root, which counts VRAM alone."]

    @staticmethod
    def remedy(gpu: Measure) -> str:
        return "It needs Linux 6.14 or later with CONFIG_CGROUP_DMEM and, in a container, the host's /sys/fs/cgroup."
