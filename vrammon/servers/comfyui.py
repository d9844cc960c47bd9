"""ComfyUI. It lists no models, so whatever it holds is one model, named after the server."""

from contextlib import suppress
from typing import ClassVar

from msgspec import Raw, Struct, field

from vrammon.plumbing.errors import CallError
from vrammon.servers.adapter import Adapter, Program
from vrammon.servers.calls import Call, Headers, WantedFields
from vrammon.servers.comfyui_workflow import read_workflow
from vrammon.servers.http_adapter import UNLOAD_TIMEOUT_S, Bytes, HttpAdapter
from vrammon.values.models import Abilities, Listed, Load, OwnCall, ServerSettings, Use, Wanted
from vrammon.values.text import MIB

LEFTOVER_BYTES = 128 * MIB  # PyTorch keeps a little after everything is freed
OUT_OF_MEMORY = (b"ran out of memory", b"OutOfMemoryError")


class Device(Struct):
    type: str = "cuda"
    torch_vram_total: Bytes = 0


class Stats(Struct):
    devices: list[Device]


class Queue(Struct):
    queue_remaining: int


class Prompt(Struct):
    exec_info: Queue


class Jobs(Struct):
    queue_running: list[list[Raw]]  # Each has its number, its id, its workflow, and more.


class RunningJob(Struct):
    follows: str | None  # The id of the last job that had ended when this one was read.
    calls: frozenset[OwnCall] = frozenset()


class JobStatus(Struct):
    status_str: str = "success"
    messages: Raw = field(default_factory=Raw)


class Job(Struct):
    status: JobStatus | None = None

    @property
    def ran_out(self) -> bool:
        failed = self.status and self.status.status_str == "error" and bytes(self.status.messages)
        return any(sign in (failed or b"") for sign in OUT_OF_MEMORY)


class Seen(Struct):
    queued: int = 0
    size: int = 0
    last_job: str | None = None
    jobs: int = 0  # that have ended well since it was last freed


def _error(path: str, status: int, message: str) -> dict[str, object]:
    return {"error": {"type": "server_error", "message": message, "details": "", "extra_info": {}}, "node_errors": {}}


class ComfyUi(HttpAdapter):
    kind, port = "comfyui", 8188
    abilities = Abilities(one_model=True, drains=True, remembers_use=True, spills=True, queues_jobs=True)
    loading_routes = r"POST (/api)?/prompt"
    status_sockets = r".*"  # Its sockets only report progress.
    body_fields: ClassVar[WantedFields] = {"prompt": 2 * MIB}  # The whole workflow. A large one has about 1 MiB.
    error_body = staticmethod(_error)

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._seen = Seen()
        self._listed: list[Listed] = []
        self._running: RunningJob | None = None

    @classmethod
    def runs_as(cls, program: Program) -> bool:
        is_main = any(word.endswith("main.py") for word in program.script)
        return is_main and "comfy" in " ".join([*program.argv[:3], program.folder()]).lower()

    def succeed(self, earlier: Adapter) -> None:
        if isinstance(earlier, ComfyUi):
            self._seen = earlier._seen

    async def listing(self, wanted: Wanted) -> list[Listed]:
        was_idle = self._listed and not self._seen.queued and self._seen.last_job is not None
        if wanted.still and was_idle and (await self._last_job())[0] == self._seen.last_job:
            return self._listed  # a job that had begun would have moved memory
        queued = (await self.get("/prompt", Prompt)).exec_info.queue_remaining
        on_gpus = [each for each in (await self.get("/system_stats", Stats)).devices if each.type != "cpu"]
        size, seen = sum(device.torch_vram_total for device in on_gpus), self._seen
        job, ran_out = await self._last_job()
        # Where the history cannot be read, a job that came and went between two looks shows only as growth.
        ended = job != seen.last_job if job else queued < seen.queued or (not queued and size > seen.size)
        emptied = not queued and size < LEFTOVER_BYTES <= seen.size
        seen.jobs = 0 if emptied else seen.jobs + (ended and not ran_out and bool(job or size >= LEFTOVER_BYTES))
        seen.queued, seen.size, seen.last_job = queued, size, job
        self.failed_loads = {self.traits.name: job} if job and ran_out else {}
        # On NVIDIA its default allocator keeps the weights out of PyTorch's figure.
        shown = size if size >= LEFTOVER_BYTES else None
        if wanted.calls:
            await self._read_running_job(queued, job)
        model = Listed(
            self.traits.name,
            shown,
            busy=queued > 0,
            loads=seen.jobs,
            doubtful=not (shown or queued),
            calls=self._running.calls if self._running else frozenset(),
        )
        self._listed = [model] if on_gpus else []
        return self._listed

    async def unload(self, name: str) -> None:
        # unload_models alone moves the weights to host RAM, which is no gain on unified memory.
        body = {"unload_models": True, "free_memory": True}
        self.check("/free", await self.request("POST", "/free", body, UNLOAD_TIMEOUT_S))
        self._seen.jobs = 0

    def use_of(self, call: Call) -> Use | None:
        if "prompt" not in call.fields:
            return None
        workflow = read_workflow(call.fields["prompt"])
        return Use(self.traits.name, workflow.digest, calls=workflow.calls)

    async def load_for(self, use: Use, headers: Headers, gpu_bytes: int) -> Load | None:
        on_cpu = all(device.type == "cpu" for device in (await self.get("/system_stats", Stats, headers)).devices)
        return Load(self.traits.name, variant=use.options or "", device="elsewhere" if on_cpu else "gpu")

    async def _read_running_job(self, queued: int, last_job: str | None) -> None:
        """Reads each workflow once, since it may have come around the gate or before vrammon started."""
        if self._running and (not queued or self._running.follows != last_job):
            self._running = None
        if self._running or not queued:
            return
        try:
            jobs = (await self.get("/queue", Jobs)).queue_running
        except CallError:  # The reply has every queued workflow, and may be too large.
            self._running = RunningJob(last_job)
            return
        for _, _, workflow, *_ in (job for job in jobs if len(job) > 2):
            self._running = RunningJob(last_job, read_workflow(bytes(workflow)).calls)

    async def _last_job(self) -> tuple[str | None, bool]:
        """Its id, which is empty before the first and None if that cannot be read, and whether it ran out of memory."""
        with suppress(CallError):
            for name, job in reversed((await self.get("/history?max_items=1", dict[str, Job])).items()):
                return name, job.ran_out
            return "", False
        return None, False
