"""The usual series of the process itself, at a third of the cost of prometheus_client's collector."""

import resource
import time

from vrammon.machine.files import THIS_MACHINE

STARTED_AT = time.time()
SERIES = (
    ("process_virtual_memory_bytes", "gauge", "Virtual memory size in bytes."),
    ("process_resident_memory_bytes", "gauge", "Resident memory size in bytes."),
    ("process_start_time_seconds", "gauge", "Start time of the process since unix epoch in seconds."),
    ("process_cpu_seconds_total", "counter", "Total user and system CPU time spent in seconds."),
    ("process_open_fds", "gauge", "Number of open file descriptors."),
    ("process_max_fds", "gauge", "Maximum number of open file descriptors."),
)
TEMPLATE = "".join(f"# HELP {name} {text}\n# TYPE {name} {kind}\n{name} %.15g\n" for name, kind, text in SERIES)


def process_exposition() -> bytes:
    virtual, resident = (
        int(pages) * resource.getpagesize() for pages in THIS_MACHINE.read("proc/self/statm").split()[:2]
    )
    descriptors = len(THIS_MACHINE.names("proc/self/fd")), resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (TEMPLATE % (virtual, resident, STARTED_AT, time.process_time(), *descriptors)).encode()
