"""PCI addresses, which are the ids of GPUs."""

import re

ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}):([0-9a-f]{2})\.([0-7])", re.IGNORECASE)


def pci_address(text: str) -> str:
    """Turn the forms that lspci and nvidia-smi print into the kernel's."""
    match = ADDRESS.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a PCI address; write it like 0000:03:00.0 (`vrammon status` lists them)")
    domain, bus, slot, function = (int(part or "0", 16) for part in match.groups())
    return f"{domain:04x}:{bus:02x}:{slot:02x}.{function}"
