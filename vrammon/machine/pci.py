"""Display functions on the PCI bus. Only files that cannot wake a device are read."""

import re
from typing import NamedTuple

from vrammon.machine.files import Files
from vrammon.values.pci import ADDRESS

DEVICES = "sys/bus/pci/devices"
AMD, NVIDIA, INTEL = 0x1002, 0x10DE, 0x8086
DISPLAY, ACCELERATOR = 0x03, 0x12  # base classes; MI300 is an accelerator


class Function(NamedTuple):
    address: str
    vendor: int
    device: int
    driver: str | None

    @property
    def is_amd_gpu(self) -> bool:
        return self.driver == "amdgpu"

    @property
    def is_nvidia_gpu(self) -> bool:
        return self.vendor == NVIDIA and self.driver == "nvidia"


def display_functions(files: Files) -> list[Function]:
    """In PCI order, whatever their driver."""
    functions = []
    for address in sorted(filter(ADDRESS.fullmatch, files.listing(DEVICES)), key=lambda name: (len(name), name)):
        base_class = _hex(files, address, "class") >> 16
        if base_class in (DISPLAY, ACCELERATOR):
            vendor, driver = _hex(files, address, "vendor"), files.link_name(f"{DEVICES}/{address}/driver")
            if base_class == DISPLAY or vendor == AMD:
                functions.append(Function(address, vendor, _hex(files, address, "device"), driver))
    return functions


def is_asleep(files: Files, address: str) -> bool:
    return files.text(f"{DEVICES}/{address}/power/runtime_status") in ("suspended", "suspending")


def may_sleep(files: Files, address: str) -> bool:
    return files.text(f"{DEVICES}/{address}/power/control") == "auto"


def _hex(files: Files, address: str, name: str) -> int:
    text = files.text(f"{DEVICES}/{address}/{name}") or ""
    return int(text, 16) if re.fullmatch("0x[0-9a-fA-F]{1,8}", text) else 0
