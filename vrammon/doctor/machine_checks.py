"""Findings about the kernel, the GPUs and the permissions."""

from collections.abc import Iterator
from pathlib import Path

from vrammon.doctor.examination import Examination
from vrammon.doctor.finding import Finding
from vrammon.machine.drivers import DRIVERS
from vrammon.machine.facts import PAGE_BYTES, zfs_advice
from vrammon.monitor.remedies import IF_GONE
from vrammon.settings.schema import overrides_for
from vrammon.values.text import GIB, MIB, size_text

ROUNDING = 0.98
LARGE_CMA_BYTES = GIB
NOTABLE_BYTES = 256 * MIB
DROP_IN = "sudo install -D -m 644 {share}/holders.conf /etc/systemd/system/vrammon.service.d/holders.conf"


def no_gpu(exam: Examination) -> Iterator[Finding]:
    if not (exam.view.cards or exam.status.gpus) and not any(other_drivers(exam)) and not exam.settings.gpus:
        remedy = "Load the GPU's driver; in a container, make /sys visible. `vrammon demo` needs no GPU."
        yield Finding("this machine", "No GPU that can be measured is bound to amdgpu, nvidia or xe.", remedy)
    elif exam.view.measures and all(gpu.card.withheld for gpu in exam.view.measures):
        remedy = "Give it one: `--gpus all` for Docker, NVIDIA's runtime class for a pod, `--gres=gpu:1` for Slurm."
        yield Finding("this container or job", "It was given none of the machine's GPUs.", remedy)


def unmeasured_gpus(exam: Examination) -> Iterator[Finding]:
    for gpu in exam.view.status.gpus:
        if gpu.remedy:
            yield Finding(gpu.id, f"It cannot be measured: {gpu.cause}.", gpu.remedy)
    for each in exam.status.gpus:
        if each.lost and all(card.id != each.id for card in exam.view.cards):
            yield Finding(each.id, "It has disappeared since the daemon saw it.", IF_GONE)


def other_drivers(exam: Examination) -> Iterator[Finding]:
    drivers = {driver.pci_vendor: driver for driver in DRIVERS.values()}
    for function in exam.facts.other_gpus:
        why = drivers[function.vendor].why_unclaimed(function) if function.vendor in drivers else None
        if why and not overrides_for(exam.settings, function.address).ignore:
            passed_on = "It is bound to vfio-pci, for a virtual machine.", "Run vrammon inside that machine."
            problem, remedy = passed_on if function.driver == "vfio-pci" else why
            ignore = f"`gpus: {{{function.address}: {{ignore: true}}}}` silences this."
            yield Finding(function.address, f"It cannot be measured. {problem}", f"{remedy} {ignore}")


def gtt_sizes(exam: Examination) -> Iterator[Finding]:
    for gpu in exam.view.measures:
        size, ttm_limit = gpu.gtt.size if gpu.gtt else None, exam.facts.ttm_limit
        if not gpu.card.unified or not size:
            continue
        if exam.host and size > exam.host.total:
            pages = max(exam.host.total // 2, exam.host.total - 8 * GIB) // PAGE_BYTES
            yield Finding(
                gpu.card.id,
                f"GTT ({size_text(size)}) is larger than RAM ({size_text(exam.host.total)}), "
                "so the machine freezes before the GPU refuses memory.",
                f"Boot with ttm.pages_limit={pages} or less, and without amdgpu.gttsize.",
            )
        raise_limit = f"Boot with ttm.pages_limit={size // PAGE_BYTES}, or lower amdgpu.gttsize to match."
        offered = gpu.card.offered
        if gpu.limit == "vram":  # ROCm is not in GTT
            continue
        if ttm_limit and ttm_limit < ROUNDING * size:
            problem = (
                f"ttm.pages_limit allows {size_text(ttm_limit)} of its {size_text(size)} of GTT; ROCm stops there."
            )
            yield Finding(gpu.card.id, problem, raise_limit)
        elif offered and offered < ROUNDING * min(size, exam.host.total if exam.host else size):
            problem = f"KFD's pool offers ROCm {size_text(offered)} of its {size_text(size)} of GTT."
            yield Finding(gpu.card.id, problem, raise_limit)


def host_memory(exam: Examination) -> Iterator[Finding]:
    host, physical = exam.host, exam.facts.physical_ram
    if host is None or not any(gpu.card.unified for gpu in exam.view.measures):
        return
    if (cma := max(host.cma_total, host.cma_free)) >= LARGE_CMA_BYTES:
        yield Finding(
            "host memory",
            f"A CMA area of {size_text(cma)} counts as available RAM, but the GPU cannot use it.",
            "vrammon subtracts what is free of it. To get that memory back, boot with a small area, such as cma=64M.",
        )
    if exam.facts.zfs_cache and any(gpu.limit == "host" for gpu in exam.view.measures):
        yield Finding("host memory", *zfs_advice(exam.facts.zfs_cache))
    if exam.facts.meminfo_is_mounted_over or (physical and host.total < 0.9 * physical):
        yield Finding(
            "host memory",
            "/proc/meminfo is made up by the container (lxcfs or the like), and GPU memory is not charged to it.",
            "Run vrammon on the host, or mount the host's /sys, /proc and /dev under one folder and pass it as --root.",
        )


def permissions(exam: Examination) -> Iterator[Finding]:
    with_clients = {card.id for card in exam.view.cards if card.has_drm_clients}
    in_kfd = [card for card in exam.view.cards if card.kfd_ids or (card.has_drm_clients and card.partitions == ())]
    partitions = [part for card in in_kfd for part in card.partitions or ()]
    unowned = sum(gpu.unowned or 0 for gpu in exam.status.gpus if gpu.id in with_clients)
    if exam.hidden_processes and unowned >= NOTABLE_BYTES:
        drop_in = DROP_IN.format(
            share="/usr/share/vrammon" if Path("/usr/share/vrammon").is_dir() else "/usr/local/share/vrammon"
        )
        reader = "The daemon" if exam.status.daemon else "This user"
        yield Finding(
            "holders",
            f"{reader} may not read the fdinfo of {exam.hidden_processes} processes, and {size_text(unowned)} has no "
            "known owner. Pressure is right regardless.",
            f"Run as root, or give the daemon CAP_SYS_PTRACE, which is close to root, and restart it:\n{drop_in}",
        )
    if in_kfd and exam.facts.hidden_kfd_nodes:
        yield Finding(
            "KFD",
            f"{exam.facts.hidden_kfd_nodes} of its nodes may not be read, so HIP cannot use those devices from here.",
            "Give the container its /dev/dri/renderD* devices. In a unit, drop PrivateDevices= and DevicePolicy=.",
        )
    elif in_kfd and not partitions:
        yield Finding("KFD", "HIP can reach no device from here.", "Give the container /dev/kfd and /dev/dri.")
    elif not all(part.permitted for part in partitions):
        remedy = "Join the render group: `sudo usermod -aG render $USER`, and log in again."
        yield Finding("KFD", "This user may not open /dev/kfd or a render node, so HIP will not see it.", remedy)


CHECKS = (no_gpu, unmeasured_gpus, other_drivers, gtt_sizes, host_memory, permissions)
