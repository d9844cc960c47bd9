"""Reads from a ComfyUI workflow what decides its need for memory, and which servers it calls."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from vrammon.values.models import OwnCall

DIGEST_CHARACTERS = 16  # That is 64 bits, for the few hundred workflows of one machine.
MAX_VALUE_CHARACTERS = 1000  # A file name or an address is shorter.
MAX_LINKS = 4  # A constant may reach an input through a few other nodes.

MODEL_FILE = re.compile(r".+\.(safetensors|sft|ckpt|pt|pth|pt2|bin|gguf|onnx|pkl|engine)", re.IGNORECASE)
# The rest match the names of inputs.
PROSE = re.compile(r"text|prompt|positive|negative|caption|system|lyrics|tags|prefix")
MODEL_CHOICE = re.compile(r"(.*_)?(model|ckpt|checkpoint)(_name|_id)?|repo_id|.*(dtype|precision|quantization|device)")
SIZE = re.compile(
    r"(.*_)?(width|height|size|length|resolution|dimensions?|megapixels|frames|frame_count|frame_load_cap|seconds"
    r"|duration|batch|batch_count|amount|aspect_ratio|scale_by|upscale_by|scale_factor|upscale_factor)"
)
PORT = re.compile(r"(.*_)?port")
CALLED_MODEL = re.compile(r".*model.*")

URL = re.compile(r"(?P<scheme>https?|wss?)://([^\s/@]*@)?(\[\S+\]|[^\s:/?#]+)(:(?P<port>[0-9]{1,5}))?([/?#]\S*)?", re.I)
HOST_AND_PORT = re.compile(r"(\[\S+\]|[\w.-]+):(?P<port>[0-9]{1,5})(/\S*)?")
ADDRESS_INPUT = re.compile(r"url|host|address|server|endpoint|base")
DEFAULT_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443}

Constant = str | int | float


class Workflow(NamedTuple):
    digest: str  # The same for another prompt or seed, and different for another model or size.
    calls: frozenset[OwnCall] = frozenset()


def read_workflow(raw: bytes) -> Workflow:
    """Reads the `prompt` of a request. One that cannot be read gets a digest that no other workflow has."""
    try:
        nodes = json.loads(raw)  # ComfyUI accepts NaN, which msgspec refuses.
        inputs = list(_inputs_of(nodes))
    except (ValueError, RecursionError):
        return Workflow(_digest(raw))
    # Nodes are numbered anew when a workflow is rebuilt, so their numbers and order are left out.
    facts = sorted(repr(each) for each in inputs if _decides_need(*each))
    calls = frozenset(call for node in nodes.values() for call in _calls_of(node, nodes))
    return Workflow(_digest("\n".join(facts).encode()), calls)


def _calls_of(node: Any, nodes: dict[str, Any]) -> Iterator[OwnCall]:
    """Yields each port that the node names, with each model that it may ask for there."""
    ports = {_port_in(name, value) for name, value in _constants_of(node, nodes)}
    inputs = _own_inputs(node).items()
    values = [_followed(value, nodes) for name, value in inputs if CALLED_MODEL.fullmatch(name.lower())]
    models = {value.strip() for value in values if isinstance(value, str) and _is_short_constant(value)}
    # A name that another node computes may be any.
    if not models or any(isinstance(value, list) for value in values):
        models = {""}
    yield from (OwnCall(port, model) for port in ports if 0 < port < 2**16 for model in models)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_CHARACTERS]


def _inputs_of(nodes: Any) -> Iterator[tuple[str, Constant]]:
    """Yields the name and the value of every input that is a constant, or that is linked to one."""
    if not isinstance(nodes, dict):
        raise ValueError("a workflow is an object")
    for node in nodes.values():
        yield from _constants_of(node, nodes)


def _constants_of(node: Any, nodes: dict[str, Any]) -> Iterator[tuple[str, Constant]]:
    for name, value in _own_inputs(node).items():
        if isinstance(value, dict):  # Some loaders of LoRAs keep each file in an object.
            yield from ((key.lower(), each) for key, each in value.items() if _is_short_constant(each))
        elif _is_short_constant(constant := _followed(value, nodes)):
            yield name.lower(), constant


def _own_inputs(node: Any) -> dict[str, Any]:
    inputs = node.get("inputs") if isinstance(node, dict) else None
    return inputs if isinstance(inputs, dict) else {}


def _followed(value: Any, nodes: dict[str, Any]) -> Any:
    """Follows a link, which reads [node, output], through nodes that have one input, as primitives do."""
    for _ in range(MAX_LINKS):
        if not isinstance(value, list) or not value:
            break
        inputs = _own_inputs(nodes.get(str(value[0])))
        if len(inputs) != 1:
            break
        (value,) = inputs.values()
    return value


def _is_short_constant(value: object) -> bool:
    if isinstance(value, str):
        return len(value) <= MAX_VALUE_CHARACTERS
    return isinstance(value, int | float)


def _decides_need(name: str, value: Constant) -> bool:
    if isinstance(value, str) and MODEL_FILE.fullmatch(value):
        return name.endswith("_name") or "encoder" in name or not PROSE.search(name)
    if isinstance(value, str) and MODEL_CHOICE.fullmatch(name):
        return True
    return SIZE.fullmatch(name) is not None


def _port_in(name: str, value: Constant) -> int:
    """Returns the port that an input names, or 0."""
    text = str(value).strip()
    if PORT.fullmatch(name) and re.fullmatch("[0-9]{1,5}", text):
        return int(text)
    if url := URL.fullmatch(text):
        return int(url["port"] or DEFAULT_PORTS[url["scheme"].lower()])
    if ADDRESS_INPUT.search(name) and (address := HOST_AND_PORT.fullmatch(text)):
        return int(address["port"])
    return 0
