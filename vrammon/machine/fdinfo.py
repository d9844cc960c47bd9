"""One DRM client, from /proc/PID/fdinfo (Documentation/gpu/drm-usage-stats.rst)."""

import re
from typing import NamedTuple

LINE = re.compile(r"^(drm-[\w-]+|pasid):[ \t]*(.*?)[ \t]*$", re.MULTILINE)
AMOUNT = re.compile(r"([0-9]{1,19})[ \t]*(KiB|kB|MiB|GiB|)")
UNITS = {"": 1, "kB": 2**10, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}  # the unit can change from read to read


class Client(NamedTuple):
    gpu: str
    id: str | None
    fields: dict[str, str]

    def amount(self, region: str) -> int | None:
        # drm-memory-* is the older name of the same figure; drm-total-* goes by preferred placement, not actual.
        for key in (f"drm-resident-{region}", f"drm-memory-{region}"):
            if match := AMOUNT.fullmatch(self.fields.get(key, "")):
                return int(match[1]) * UNITS[match[2]]
        return None


def parse_client(text: str) -> Client | None:
    fields = dict(LINE.findall(text)) if "drm-pdev" in text else {}
    if "drm-pdev" not in fields:
        return None
    return Client(fields["drm-pdev"].lower(), fields.get("drm-client-id") or fields.get("pasid"), fields)
