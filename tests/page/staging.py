"""Made-up answers for the page, for states that a daemon is hard to bring into."""

import time

from msgspec import structs

from vrammon.service.routes import PageData
from vrammon.values.hardware import Pool
from vrammon.values.messages import load_message
from vrammon.values.notices import notices_of
from vrammon.values.reports import Event, Gpu, Holder, Loading, ServerState, Status, Verdict, Waiter, timestamp
from vrammon.values.text import GIB

NOW = time.time()
OLLAMA = ServerState(name="ollama", kind="ollama", up=True, url="http://127.0.0.1:11434")
NO_FIGURES = dict.fromkeys(("vram", "pressure", "available", "limit", "contended", "unowned")) | {"level": "unknown"}


def ago(seconds):
    return timestamp(NOW - seconds)


def address(index):
    return f"0000:{index + 3:02x}:00.0"


def gpu(index=0, used=8, **fields):
    """A card of 24 GiB."""
    usual = {
        "id": address(index),
        "vendor": "amd",
        "name": "Radeon RX 7900 XTX",
        "gfx": "gfx1100",
        "unified": False,
        "state": "active",
        "ordinals": (index,),
        "vram": Pool(int(used * GIB), 24 * GIB),
        "gtt": None,
        "combined": None,
        "pressure": used / 24,
        "available": int((24 - used) * GIB),
        "limit": "vram",
        "level": "ok",
        "contended": False,
        "thresholds": {"warning": 0.8, "critical": 0.9},
        "unowned": int(used * GIB) - sum(each.bytes or 0 for each in fields.get("holders", ())),
    }
    return Gpu(**usual | fields)


def holder(name, size, pid=None, **fields):
    return Holder(name=name, bytes=size and int(size * GIB), pid=pid, **fields)


def model(name, size, reason="pressure is below critical", **fields):
    return Verdict(server="ollama", name=name, bytes=size * GIB, reason=reason, **fields)


def event(name, seconds_ago, message, index=0, **fields):
    figures = {"level": "critical", "previous_level": "ok", "pressure": 0.95, "available": GIB, "contended": True}
    return Event(event=name, time=ago(seconds_ago), gpu=address(index), message=message, **figures | fields)


def receipt(outcome, seconds_ago, message, index=0, **fields):
    name = "eviction_failed" if outcome == "failed" else "evicted"
    return event(name, seconds_ago, message, index, outcome=outcome, server="ollama", **{"freed_bytes": 0} | fields)


def load(outcome, seconds_ago, model, index=0, **fields):
    told = event("loaded", seconds_ago, "", index, outcome=outcome, server="ollama", model=model, **fields)
    return structs.replace(told, message=load_message(told, has_gate=True))


def answer(*gpus, events=(), loads=(), older=0, caption=None, **fields):
    status = Status(gpus=gpus, time=ago(0), daemon=True, **{"servers": (OLLAMA,)} | fields)
    return PageData(
        status=status,
        notices=notices_of(status),
        loads=list(loads),
        receipts=[each for each in events if each.outcome],
        events=[each for each in events if not each.outcome],
        older=older,
        trend={each.id: [(age, each.pressure) for age in range(300, -1, -4)] for each in gpus},
        interval=1.0,
        caption=caption,
    )


def bad_day(**status):
    """Eight GPUs, and something of everything that the page can show."""
    crowded = gpu(
        6,
        23,
        level="critical",
        contended=True,
        holders=(
            holder("qwen3:14b", 9, 4102, server="ollama", user="ollama", unit="ollama.service", started=ago(9000)),
            holder("gemma3:27b", 7, 4188, server="ollama", user="ollama"),
            *(holder("python", 0.75, 5000 + number, container="3f9a1c2b7d10") for number in range(7)),
        ),
        models=(
            model("qwen3:14b", 9, "an unload is under way", next=True),
            model("gemma3:27b", 7, "busy", on_cpu=11 * GIB, spilled=True),
            model("phi4", 2, "it is being unloaded", state="leaving"),
        ),
        waiting=(Waiter(who="llama-3.3-70b", bytes=16 * GIB, since=ago(12), reason="Waiting for gemma3:27b: busy"),),
    )
    events = (
        receipt("dry_run", 280, "Would have unloaded mistral (4.4 GiB), but this is a dry run", 6),
        event("restored", 220, "Restored whisper, now that there is room", 6),
        receipt("no_effect", 170, "Unloaded mistral because python took 3.0 GiB, but that freed nothing", 6),
        receipt("failed", 110, "Could not unload phi4, which was to be evicted because of python: timed out", 6),
        event("critical", 62, "The Radeon RX 7900 XTX is at critical: 96% full, with 1.0 GiB available", 6),
        receipt("freed", 60, "Unloaded llava (6.0 GiB) because python took 5.3 GiB of the Radeon RX 7900 XTX", 6),
        event("spilled", 30, "gemma3:27b did not fit, so 61% of it (11.0 GiB) runs on the CPU", 6, server="ollama"),
    )
    down = ServerState(name="vllm", kind="vllm", up=False, cause="Connection refused", url="http://127.0.0.1:8000")
    return answer(
        gpu(0, 8, holders=(holder("llama3.2", 8, 3100),), models=(model("llama3.2", 8, next=True),), reserved=6 * GIB),
        gpu(1, 20, level="warning"),
        gpu(2, state="unreadable", lost=True, cause="it is no longer on the bus", **NO_FIGURES),
        gpu(3, state="asleep", cause="it is asleep", **NO_FIGURES),
        gpu(4, 12),
        gpu(5, 0.2),
        crowded,
        gpu(7, 3),
        events=events,
        loads=(
            load("failed", 200, "mixtral", 6, gated=True),
            load("whole", 50, "llama3.2", gated=True, took_bytes=8 * GIB, load_s=4.0, waited_s=0.0),
            load("spilled", 30, "gemma3:27b", 6, gated=False),
        ),
        **{
            "loading": (Loading(server="ollama", model="phi3", bytes=6 * GIB, gpus=(address(0),), since=ago(3)),),
            "servers": (OLLAMA, down),
            "unplaced": (model("whisper", 3, "unloaded until its memory has been available", state="stopped"),),
            "paused_until": ago(-3600),
        }
        | status,
    )
