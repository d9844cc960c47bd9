"""The host's RAM."""

import re

from vrammon.machine.files import Files
from vrammon.values.hardware import Host

FIELD = re.compile(r"\n(MemTotal|MemAvailable|GPUReclaim|CmaTotal|CmaFree): *([0-9]{1,16}) kB")


def read_host(files: Files) -> Host | None:
    fields = {name: int(kib) * 1024 for name, kib in FIELD.findall("\n" + (files.text("proc/meminfo") or ""))}
    if not fields.get("MemTotal") or fields.get("MemAvailable", float("inf")) > 2 * fields["MemTotal"]:
        return None
    return Host(
        total=fields["MemTotal"],
        available=fields["MemAvailable"],
        gpu_reclaim=fields.get("GPUReclaim"),
        cma_total=fields.get("CmaTotal", 0),
        cma_free=fields.get("CmaFree", 0),
    )
