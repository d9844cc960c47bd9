"""Display functions on the PCI bus. Only files that cannot wake a device are read."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vrammon.machine.files import Files
from vrammon.values.pci import ADDRESS

DEVICES = "sys/bus/pci/devices"
AMD = 0x1002
RADEON_NAMES = "usr/share/libdrm/amdgpu.ids"
PCI_NAMES = ("usr/share/hwdata/pci.ids", "usr/share/misc/pci.ids")
DISPLAY, ACCELERATOR = 0x03, 0x12  # base classes; MI300 is an accelerator


class Function(NamedTuple):
    address: str
    vendor: int
    device: int
    driver: str | None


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


def product_name(files: Files, function: Function) -> str | None:
    """From the ID lists under the root, or else from this system's own."""
    revision = _hex(files, function.address, "revision")

    def search() -> str | None:
        for root in dict.fromkeys((files.root, "/")):
            radeons = _lines(Path(root, RADEON_NAMES)) if function.vendor == AMD else ()
            names = [
                line.split(",", 2)[2] for line in radeons if line.startswith(f"{function.device:04X},\t{revision:02X},")
            ]
            for name in filter(None, (*names, *(_pci_name(Path(root, each), function) for each in PCI_NAMES))):
                return name.strip()[:80]
        return None

    return files.look_up(f"name of {function.vendor:04x}:{function.device:04x}:{revision:02x}", search)


def _pci_name(path: Path, function: Function) -> str | None:
    """An entry reads `Navi 31 [Radeon RX 7900 XT/7900 XTX]`, and people know what is in the brackets."""
    vendor = ""
    for line in _lines(path):
        vendor = vendor if line[0] in "\t#\n" else line[:4]
        if vendor == f"{function.vendor:04x}" and line.startswith(f"\t{function.device:04x} "):
            return line[6:].rpartition("[")[2].strip(" ]\n")
    return None


def _lines(path: Path) -> Iterator[str]:
    with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        yield from file


def is_asleep(files: Files, address: str) -> bool:
    """On its way down or up, its counters are already, or still, those of a card that sleeps."""
    return files.text(f"{DEVICES}/{address}/power/runtime_status") in ("suspended", "suspending", "resuming")


def may_sleep(files: Files, address: str) -> bool:
    return files.text(f"{DEVICES}/{address}/power/control") == "auto"


def _hex(files: Files, address: str, name: str) -> int:
    text = files.text(f"{DEVICES}/{address}/{name}") or ""
    return int(text, 16) if re.fullmatch("0x[0-9a-fA-F]{1,8}", text) else 0
