"""Which requests load which model, and how large it is thought to be."""

import json
import re
from urllib.parse import parse_qsl

import pytest

from vrammon.gate.fields import read_fields
from vrammon.servers import KINDS
from vrammon.servers.calls import Call
from vrammon.settings import Settings

M = {"model": "m"}


def use_of(kind, line, body):
    adapter = KINDS[kind](Settings.from_dict({"servers": [{"kind": kind}]}).servers[0])
    route, _, query = line.partition("?")
    if re.fullmatch(adapter.loading_routes, route):
        fields = read_fields(json.dumps(body).encode(), "application/json", adapter.body_fields)
        return adapter.use_of(Call(*route.split(), dict(parse_qsl(query)), fields))
    return None


@pytest.mark.parametrize(
    ("kind", "line", "body", "model"),
    [
        *(("ollama", f"POST /api/{route}", M, "m:latest") for route in ("generate", "chat", "embed", "embeddings")),
        *(("ollama", f"POST /v1/{route}", M, "m:latest") for route in ("responses", "messages", "images/edits")),
        *(("ollama", f"POST /api/{route}", M, None) for route in ("show", "pull", "create", "copy")),
        ("ollama", "POST /api/chat", {"MODEL": "registry.ollama.ai/library/M:8B"}, "m:8b"),
        ("ollama", "POST /api/chat", {"model": "m:local"}, "m:latest"),
        ("ollama", "POST /api/chat", {"model": "m:120b-cloud"}, None),
        ("ollama", "POST /api/chat", M | {"keep_alive": "0s", "messages": []}, None),
        ("ollama", "POST /api/generate", M | {"keep_alive": 0}, None),
        ("ollama", "POST /api/generate", M | {"keep_alive": 0, "prompt": "a"}, "m:latest"),
        ("ollama", "POST /api/embed", M | {"keep_alive": 0}, "m:latest"),
        ("ollama", "POST /api/chat", {"model": 5}, None),
        *(("llama.cpp", f"POST /{route}", M, "m") for route in ("tokenize", "v1/rerank", "infill", "models/load")),
        *(("llama.cpp", f"GET /{route}?model=m", {}, "m") for route in ("props", "slots", "metrics", "lora-adapters")),
        *(
            ("llama.cpp", line, {}, None)
            for line in ("GET /props", "GET /v1/models?model=m", "POST /completion?model=m")
        ),
        ("llama.cpp", "POST /models/unload", M, None),
        *(("lemonade", f"POST /{base}/chat/completions", M, "m") for base in ("v0", "v1", "api/v0", "api/v1")),
        ("lemonade", "POST /api/v1/load", {"model_name": "m"}, "m"),
        ("lemonade", "POST /api/chat", {"model": "m:latest"}, "m"),
        ("lemonade", "POST /api/v1/unload", {"model_name": "m"}, None),
        *(
            ("vllm", line, {}, "")
            for line in ("POST /v1/completions", "POST /pooling", "GET /v1/realtime", "POST /wake_up")
        ),
        *(("vllm", line, M, None) for line in ("POST /tokenize", "POST /sleep", "GET /v1/models", "GET /health")),
        *(("comfyui", f"POST {route}", {"prompt": {}}, "comfyui") for route in ("/prompt", "/api/prompt")),
        *(("comfyui", line, {"prompt": {}}, None) for line in ("GET /prompt", "POST /upload/image", "POST /free")),
        *(
            ("llama-swap", line, M, "m")
            for line in ("POST /v1/messages", "POST /sdapi/v1/txt2img", "GET /props?model=m")
        ),
        ("llama-swap", "GET /upstream/team/m/health", {}, "team/m/health"),
        *(("llama-swap", line, M, None) for line in ("GET /running", "GET /v1/models", "POST /api/models/unload/m")),
        ("llama-swap", "POST /audioapi/v1/tasks/run", M, "m"),
        ("llama-swap", "POST /comfyui/api/prompt", {}, "comfyui_auto"),
        *(("llama-swap", line, {}, None) for line in ("GET /upstream/m/x.js", "GET /comfyui/ws")),
        ("lmstudio", "POST /api/v1/models/load", M, "m"),
        ("lmstudio", "POST /api/v1/models/unload", M, None),
    ],
)
def test_the_model_that_a_request_would_load(kind, line, body, model):
    use = use_of(kind, line, body)
    assert (use and use.model) == model


@pytest.mark.parametrize(
    ("line", "options", "reloading"),
    [
        ("POST /api/chat", {"num_ctx": 8192, "temperature": 0, "num_gpu": 0}, "num_ctx=8192 num_gpu=0"),
        ("POST /api/chat", {"temperature": 0}, ""),
        ("POST /v1/chat/completions", {"num_ctx": 8192}, ""),
    ],
)
def test_only_the_options_that_make_ollama_reload_count(line, options, reloading):
    assert use_of("ollama", line, M | {"options": options}).options == reloading
