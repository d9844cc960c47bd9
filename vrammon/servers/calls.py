"""A request at a gate as a server's file sees it, and the shapes in which the APIs refuse one."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import msgspec

T = TypeVar("T")

Headers = Mapping[str, str]


class Call(NamedTuple):
    method: str
    path: str
    query: Mapping[str, str]
    fields: Mapping[str, bytes]  # those at the top of its body, each as JSON; a long one is cut

    def field(self, name: str, shape: type[T]) -> T | None:
        try:
            return msgspec.json.decode(self.fields.get(name, b""), type=shape)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return None


def openai_error(path: str, status: int, message: str) -> dict[str, object]:
    if path.endswith("/v1/messages"):  # Anthropic's
        return {"type": "error", "error": {"type": "api_error", "message": message}}
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def ollama_error(path: str, status: int, message: str) -> dict[str, object]:
    return openai_error(path, status, message) if "/v1/" in path or "/v0/" in path else {"error": message}
