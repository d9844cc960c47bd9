"""Which GPUs there are."""

from msgspec import structs

from vrammon.machine import amd, kfd, pci
from vrammon.machine.files import Files, whole_number
from vrammon.settings.schema import Settings, overrides_for
from vrammon.values.hardware import Card, Partition

OVERRIDDEN = "the configuration says so"


def discover(files: Files, settings: Settings) -> tuple[Card, ...]:
    """In PCI order. Ignored GPUs are included, because the runtimes still count them."""
    functions = pci.display_functions(files)
    amd_addresses = {function.address for function in functions if function.is_amd_gpu}
    chips = kfd.read_chips(files, amd_addresses) if amd_addresses else None
    nvidia = _nvidia_cards(files, [function for function in functions if function.is_nvidia_gpu])
    cards = []
    for function in functions:
        if function.is_amd_gpu:
            cards.append(amd.describe(files, function, (chips or {}).get(function.address), chips is not None))
        elif function.is_nvidia_gpu:
            cards.append(nvidia[function.address])
    return tuple(_overridden(card, overrides_for(settings, card.id).unified) for card in cards)


def fingerprint(files: Files) -> list[list[str]]:
    """A cheap look that changes when a GPU comes, goes or is rebound."""
    folders = (pci.DEVICES, "sys/bus/pci/drivers/amdgpu", "sys/bus/pci/drivers/nvidia", kfd.NODES)
    return [files.listing(folder) for folder in folders]


def boot_id(files: Files) -> str | None:
    path = "proc/sys/kernel/random/boot_id"
    return files.text(path) or Files().text(path)


def _nvidia_cards(files: Files, functions: list[pci.Function]) -> dict[str, Card]:
    """Until nvidia-smi says which cards a container has, its device nodes are the best guide."""
    names = files.listing("dev") if functions else []
    minors = {whole_number(name.removeprefix("nvidia")) for name in names if name.startswith("nvidia")} - {None}
    return {
        function.address: Card(
            id=function.address,
            vendor="nvidia",
            name=f"NVIDIA GPU {function.device:04x}",
            evidence="nvidia-smi has not reported its memory",
            partitions=(Partition(place),) if place in minors or len(minors) >= len(functions) else (),
        )
        for place, function in enumerate(functions)
    }


def _overridden(card: Card, unified: bool | None) -> Card:
    return card if unified is None else structs.replace(card, unified=unified, evidence=OVERRIDDEN)
