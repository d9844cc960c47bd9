"""One DRM client's memory, from /proc/PID/fdinfo (Documentation/gpu/drm-usage-stats.rst)."""

import re
from typing import NamedTuple

from vrammon.values.hardware import Held

LINE = re.compile(r"^(drm-[\w-]+|pasid):[ \t]*(.*?)[ \t]*$", re.MULTILINE)
AMOUNT = re.compile(r"([0-9]{1,19})[ \t]*(KiB|kB|MiB|GiB|)")
UNITS = {"": 1, "kB": 2**10, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}  # the unit can change from read to read


class Client(NamedTuple):
    gpu: str
    id: str | None
    held: Held


def parse_client(text: str) -> Client | None:
    if "drm-pdev" not in text:
        return None
    fields = dict(LINE.findall(text))
    vram, gtt = _amount(fields, "vram"), _amount(fields, "gtt")
    if fields.get("drm-driver") != "amdgpu" or "drm-pdev" not in fields or (vram is None and gtt is None):
        return None
    identity = fields.get("drm-client-id") or fields.get("pasid")
    return Client(fields["drm-pdev"].lower(), identity, Held(vram or 0, gtt or 0))


def _amount(fields: dict[str, str], region: str) -> int | None:
    # drm-memory-* is the older name of the same figure; drm-total-* goes by preferred placement, not actual.
    for key in (f"drm-resident-{region}", f"drm-memory-{region}"):
        if match := AMOUNT.fullmatch(fields.get(key, "")):
            return int(match[1]) * UNITS[match[2]]
    return None
