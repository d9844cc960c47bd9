"""ComfyUI 0.23. A job is answered at once and loads afterwards, and running out of memory is no HTTP error."""

import threading
import time
import uuid

from tests.support.standins.base import StandIn
from tests.support.standins.websocket import WebSocket
from vrammon.values.text import GIB, MIB

OUT_OF_MEMORY = {"exception_type": "torch.OutOfMemoryError", "exception_message": "you ran out of memory on your GPU"}


class ComfyUi(StandIn):
    kind, queued = "comfyui", 0
    pages_weights = False  # NVIDIA's default, which keeps them out of torch_vram_total
    weights, activations = 0, 0  # of a job; the second are taken near its end

    def __init__(self, card=None):
        super().__init__(card)
        self._workflows = {}  # Those of the jobs in its queue, by id.
        self.history, self._must_free, self._worker = {}, False, threading.Lock()

    def route(self, request):
        origin = request.headers.get("Origin")
        if origin and origin.partition("//")[2] != request.headers["Host"]:
            return 403, b""
        match request.method, request.path.removeprefix("/api"):
            case "GET", "/prompt":
                return 200, {"exec_info": {"queue_remaining": self.queued}}
            case "GET", "/queue":
                jobs = [[0, job, workflow, {}, []] for job, workflow in list(self._workflows.items())]
                return 200, {"queue_running": jobs[:1], "queue_pending": jobs[1:]}
            case "GET", "/system_stats":
                return 200, {"system": {"os": "linux", "comfyui_version": "0.23.0"}, "devices": [self._device()]}
            case "GET", "/ws":
                return self._report_status
            case "GET", "/history":
                return 200, dict(list(self.history.items())[-int(request.query.get("max_items", 0)) :])
            case "POST", "/prompt" if not (request.body or {}).get("prompt"):
                return 400, {"error": {"type": "no_prompt", "message": "No prompt provided"}, "node_errors": {}}
            case "POST", "/prompt":
                job = self.submit(request.body["prompt"])
                return 200, {"prompt_id": job, "number": len(self.history), "node_errors": {}}
            case "POST", "/free":
                self._must_free = self._must_free or bool(request.body.get("free_memory"))
                self._obey_flags()
                return 200, b""
        return super().route(request)

    def submit(self, workflow=None):
        job = str(uuid.uuid4())
        self._workflows[job] = workflow or {}
        self.queued += 1
        threading.Thread(target=self._work, args=(job,), daemon=True).start()
        return job

    def _report_status(self, handler):
        """Speaks all the time, as it does with the common monitoring extensions."""
        socket = WebSocket(handler)
        while not self.closing.wait(0.05):
            socket.send('{"type": "status"}')

    def _device(self):
        held = sum(model.size for model in self.models.values())
        shown = 32 * MIB if self.pages_weights or not held else held
        sizes = {"vram_total": self.room * GIB, "vram_free": int(self.free * GIB), "torch_vram_free": 0}
        return {"name": "cuda:0", "type": "cuda", "index": 0, "torch_vram_total": shown, **sizes}

    def _obey_flags(self):
        if self._must_free and not self.queued:
            self._must_free = False
            for name in list(self.models):
                self.unload(name)

    def _work(self, job):
        with self._worker:
            time.sleep(self.load_s)
            if self.weights and not self.models:
                self.load("checkpoint", min(self.weights, self.free))
            self.may_answer.wait(60)
            fits = self.activations <= self.free
            self.hold("activations", self.activations * fits)
            time.sleep(self.load_s)
            self.hold("activations", 0)
            if not fits:
                self.failed.append(job)
                self.drop("checkpoint")
            messages = [["execution_success", {}] if fits else ["execution_error", OUT_OF_MEMORY]]
            self.history[job] = {"status": {"status_str": "success" if fits else "error", "messages": messages}}
            del self._workflows[job]
            self.queued -= 1
            self._obey_flags()
