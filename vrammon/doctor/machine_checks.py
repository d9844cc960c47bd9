"""Findings about the kernel, the GPUs and the permissions."""

from collections.abc import Iterator

from vrammon.doctor.examination import Examination
from vrammon.doctor.finding import Finding
from vrammon.machine import pci
from vrammon.machine.setup import PAGE_BYTES
from vrammon.settings.schema import overrides_for
from vrammon.values.text import GIB, MIB, size_text

ROUNDING = 0.98
LARGE_CMA_BYTES = GIB
NOTABLE_BYTES = 256 * MIB
DROP_IN = (
    "sudo install -D -m 644 /usr/local/share/vrammon/holders.conf /etc/systemd/system/vrammon.service.d/holders.conf"
)


def no_gpu(exam: Examination) -> Iterator[Finding]:
    if not exam.planner.cards and not exam.setup.other_gpus:
        remedy = "Load amdgpu or NVIDIA's driver; in a container, make /sys visible. `vrammon demo` needs no GPU."
        yield Finding("this machine", "No PCI function is bound to amdgpu or nvidia.", remedy)


def unmeasured_gpus(exam: Examination) -> Iterator[Finding]:
    for gpu in exam.gpus:
        if gpu.pressure is None and gpu.state != "asleep":
            remedy = "Look in `dmesg` for the driver's errors."
            if gpu.card.vendor == "nvidia":
                remedy = (
                    "Check that `nvidia-smi` is on PATH and works as this user, and look in `dmesg` for Xid errors."
                )
            elif gpu.state == "active":
                remedy = f"Add `gpus: {{{gpu.card.id}: {{unified: true}}}}` for an APU, or `false` for a card."
            yield Finding(gpu.card.id, f"It cannot be measured: {gpu.cause}.", remedy)


def other_drivers(exam: Examination) -> Iterator[Finding]:
    for function in exam.setup.other_gpus:
        if overrides_for(exam.settings, function.address).ignore:
            continue
        wanted = "amdgpu" if function.vendor == pci.AMD else "NVIDIA's own driver"
        ignore = f"`gpus: {{{function.address}: {{ignore: true}}}}` silences this."
        if function.driver == "vfio-pci":
            problem, remedy = "It is bound to vfio-pci, for a virtual machine.", "Run vrammon inside that machine."
        elif function.vendor == pci.INTEL:
            problem, remedy = "Intel's drivers publish no memory counters.", "Watch it with another tool."
        else:
            problem, remedy = f"It is bound to {function.driver or 'no driver'}.", f"Bind it to {wanted}."
        yield Finding(function.address, f"It cannot be measured. {problem}", f"{remedy} {ignore}")


def gtt_sizes(exam: Examination) -> Iterator[Finding]:
    for gpu in exam.gpus:
        size, ttm_limit = gpu.gtt.size if gpu.gtt else None, exam.setup.ttm_limit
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
        offered = [part.size for part in gpu.card.partitions or () if part.size and part.shares == 1]
        if ttm_limit and ttm_limit < ROUNDING * size:
            problem = (
                f"ttm.pages_limit allows {size_text(ttm_limit)} of its {size_text(size)} of GTT; ROCm stops there."
            )
            yield Finding(gpu.card.id, problem, raise_limit)
        elif gpu.limit != "vram" and offered and offered[0] < ROUNDING * min(size, gpu.pool):
            problem = f"KFD's pool offers ROCm {size_text(offered[0])} of its {size_text(size)} of GTT."
            yield Finding(gpu.card.id, problem, raise_limit)


def host_memory(exam: Examination) -> Iterator[Finding]:
    host, physical = exam.host, exam.setup.physical_ram
    if host is None or not any(gpu.card.unified for gpu in exam.gpus):
        return
    if (cma := max(host.cma_total, host.cma_free)) >= LARGE_CMA_BYTES:
        yield Finding(
            "host memory",
            f"A CMA area of {size_text(cma)} counts as available RAM, but the GPU cannot use it.",
            "vrammon subtracts what is free of it. To get that memory back, boot with a small area, such as cma=64M.",
        )
    if exam.setup.meminfo_is_mounted_over or (physical and host.total < 0.9 * physical):
        yield Finding(
            "host memory",
            "/proc/meminfo is made up by the container (lxcfs or the like), and GPU memory is not charged to it.",
            "Run vrammon on the host, or mount the host's /sys, /proc and /dev under one folder and pass it as --root.",
        )


def permissions(exam: Examination) -> Iterator[Finding]:
    amd = [gpu for gpu in exam.status.gpus if gpu.vendor == "amd"]
    partitions = [part for gpu in exam.gpus if gpu.card.vendor == "amd" for part in gpu.card.partitions or ()]
    unowned = sum(gpu.unowned or 0 for gpu in amd)
    if exam.hidden_processes and unowned >= NOTABLE_BYTES:
        reader = "The daemon" if exam.status.daemon else "This user"
        yield Finding(
            "holders",
            f"{reader} may not read the fdinfo of {exam.hidden_processes} processes, and {size_text(unowned)} has no "
            "known owner. Pressure is right regardless.",
            f"Run as root, or give the service CAP_SYS_PTRACE, which is close to root, and restart it:\n{DROP_IN}",
        )
    if amd and exam.setup.hidden_kfd_nodes:
        yield Finding(
            "KFD",
            f"{exam.setup.hidden_kfd_nodes} of its nodes may not be read, so HIP cannot use those devices from here.",
            "Give the container its /dev/dri/renderD* devices. In a unit, drop PrivateDevices= and DevicePolicy=.",
        )
    elif amd and not partitions and any(gpu.ordinals == () for gpu in amd):
        yield Finding("KFD", "HIP can reach no device from here.", "Give the container /dev/kfd and /dev/dri.")
    elif not all(part.permitted for part in partitions):
        remedy = "Join the render group: `sudo usermod -aG render $USER`, and log in again."
        yield Finding("KFD", "This user may not open /dev/kfd or a render node, so HIP will not see it.", remedy)


CHECKS = (no_gpu, unmeasured_gpus, other_drivers, gtt_sizes, host_memory, permissions)
