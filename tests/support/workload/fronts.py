"""The HTTP APIs of the lifelike servers: as much of each as vrammon and the workload's clients use."""

import struct
from datetime import UTC, datetime

from aiohttp import web
from msgspec import structs

from tests.support.workload.live import blob_of
from tests.support.world.llama import WEIGHTS_SHARE
from vrammon.values.text import GIB

TICKET_HEADER = "X-Ticket"  # It tells a server which of the workload's requests has arrived.

# Every Ollama model has this shape, whose cache takes 128 KiB for each token.
SHAPE = {"block_count": 32, "attention.head_count": 32, "attention.head_count_kv": 8, "attention.key_length": 128}
SHAPE |= {"attention.value_length": 128, "embedding_length": 4096, "context_length": 32768}
BEYOND_WEIGHTS_GIB = 0.5625  # That cache for 4096 tokens, and the compute buffer.
LONGER_CONTEXT_GIB = 1.5  # What 16384 tokens add.


class Front:
    """A subclass has `path`, `body_for` and `route`."""

    def __init__(self, world, server, folder):
        self.world = world
        self.server = server
        self.folder = folder

    async def start(self):
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        port = self._runner.addresses[0][1]
        self.server.traits = structs.replace(self.server.traits, port=port)
        self.url = f"http://127.0.0.1:{port}"

    async def stop(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        body = await request.json() if request.can_read_body else {}
        answer = await self.route(request, body)
        status, reply = answer or (404, {"error": "not found"})
        return web.json_response(reply, status=status)

    async def _serve(self, request):
        return await self.world.serve(int(request.headers[TICKET_HEADER]))


class OllamaFront(Front):
    path = "/api/generate"

    def body_for(self, use):
        body = {"model": use.model, "prompt": "Hello", "stream": False}
        if use.options:
            body["options"] = {"num_ctx": context_of(use.options)}
        if use.keep_alive_s is not None:
            body["keep_alive"] = use.keep_alive_s
        return body

    async def route(self, request, body):
        name = body.get("model", "").removesuffix(":latest")
        match request.path:
            case "/api/version":
                return 200, {"version": "0.24.0"}
            case "/api/tags":
                return 200, {"models": [self._tag(name) for name in self.server.sizes if isinstance(name, str)]}
            case "/api/ps":
                return 200, {"models": [self._entry(runner) for runner in self.server.runners() if runner.is_ready]}
            case "/api/show":
                info = {"general.architecture": "qwen3"} | {f"qwen3.{key}": value for key, value in SHAPE.items()}
                return 200, {
                    "modelfile": f"FROM /blobs/{blob_of(name)}\n",
                    "parameters": "num_ctx 4096",
                    "model_info": info,
                }
            case "/api/generate" if "prompt" not in body:
                self.world.unload(self.server, name)
                return 200, {"done": True, "done_reason": "unload"}
            case "/api/generate":
                if await self._serve(request) == "served":
                    return 200, {"done": True, "done_reason": "stop"}
                return 500, {"error": "llama runner process has terminated: cudaMalloc failed: out of memory"}
        return None

    def _tag(self, name):
        size = int((self.server.sizes[name] - BEYOND_WEIGHTS_GIB) * GIB)
        return {"name": f"{name}:latest", "digest": name, "size": size}

    def _entry(self, runner):
        on_gpu = self.server.listed_bytes(runner)
        expires_at = self.server.expires_at(runner) + self.world.unix_offset
        return {
            "name": f"{runner.name}:latest",
            "digest": runner.name,
            "size": on_gpu + runner.on_cpu,
            "size_vram": on_gpu,
            "context_length": context_of(runner.options),
            "expires_at": datetime.fromtimestamp(expires_at, UTC).isoformat(),
        }


class LlamaFront(Front):
    path = "/v1/chat/completions"

    async def start(self):
        # A file of the model's size, with an empty header and no blocks on the disk, gives vrammon its estimate.
        for name, size in self.server.sizes.items():
            with (self.folder / f"{name}.gguf").open("wb") as file:
                file.write(struct.pack("<4sIQQ", b"GGUF", 3, 0, 0))
                file.truncate(int(size * GIB))
        await super().start()

    def body_for(self, use):
        return {"model": use.model, "messages": [{"role": "user", "content": "Hello"}]}

    async def route(self, request, body):
        name = body.get("model") or request.query.get("model")
        match request.path:
            case "/props":
                return 200, {"role": "router"}
            case "/models":
                return 200, {"data": [self._entry(name) for name in self.server.sizes]}
            case "/slots" | "/models/unload" if name not in self.server.models:
                return 400, {"error": {"code": 400, "message": "model is not loaded"}}
            case "/slots":
                return 200, [{"is_processing": self.server.is_busy(name)}]
            case "/models/unload":
                self.world.unload(self.server, name)
                return 200, {"success": True}
            case "/v1/chat/completions":
                outcome = await self._serve(request)
                if outcome == "served":
                    return 200, {"choices": []}
                message = f"model name={name} failed to load" if outcome == "failed" else "proxy error"
                return 500, {"error": {"code": 500, "message": message, "type": "server_error"}}
        return None

    def _entry(self, name):
        runner = self.server.models.get(name)
        arguments = ["--model", str(self.folder / f"{name}.gguf"), "--ctx-size", "4096"]
        if not self.server.traits.spills:
            arguments += ["--fit", "off"]
        if runner is None:
            arguments += ["--port", self.server.failed.get(name, "0")]
            return {
                "id": name,
                "status": {"value": "unloaded", "args": arguments, "failed": name in self.server.failed},
            }
        arguments += ["--port", str(runner.pid)]
        if not runner.is_ready:
            return {"id": name, "status": {"value": "loading", "args": arguments}}
        meta = {"size": int(runner.attempt.size_bytes * WEIGHTS_SHARE)}
        return {"id": name, "status": {"value": "loaded", "args": arguments}, "meta": meta}


class ComfyFront(Front):
    path = "/prompt"

    def body_for(self, use):
        loader = {"class_type": "CheckpointLoaderSimple", "inputs": {"ckpt_name": f"{use.options}.safetensors"}}
        return {"prompt": {"1": loader}}

    async def route(self, request, body):
        runner = self.server.runner
        match request.method, request.path:
            case "GET", "/prompt":
                return 200, {"exec_info": {"queue_remaining": len(runner.running)}}
            case "GET", "/system_stats":
                shown = int(sum(runner.held.values()) * self.server.listed_share)
                return 200, {"devices": [{"type": "cuda", "torch_vram_total": shown}]}
            case "GET", "/history":
                return 200, self._last_job()
            case "POST", "/free":
                self.world.unload(self.server, runner.name)
                return 200, {}
            case "POST", "/prompt":
                await self._serve(request)
                return 200, {"prompt_id": request.headers[TICKET_HEADER], "node_errors": {}}
        return None

    def _last_job(self):
        job = next((each for each in reversed(self.world.attempts) if each.model == "comfyui" and each.ended_at), None)
        if job is None:
            return {}
        status = {"status_str": "success", "messages": []}
        if job.outcome == "failed":
            status = {"status_str": "error", "messages": [["execution_error", {"exception_type": "OutOfMemoryError"}]]}
        return {f"job at {job.began_at}": {"status": status}}


def context_of(options):
    return int(options.removeprefix("num_ctx="))
