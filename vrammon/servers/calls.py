"""A request at a gate as a server's file sees it, and the shapes in which the APIs refuse one."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import msgspec

T = TypeVar("T")

Headers = Mapping[str, str]
WantedFields = Mapping[str, int]  # The lower-case names of a body's top-level fields, with the most bytes to keep.

SHORT_FIELD_BYTES = 16 * 1024  # A model's name and its options are shorter.


def short_fields(*names: str) -> dict[str, int]:
    """Declares fields that are short, or of which the start is enough to tell that they are not empty."""
    return dict.fromkeys(names, SHORT_FIELD_BYTES)


class Call(NamedTuple):
    """A request, with those fields of its body that the server's file lists in `body_fields`."""

    method: str
    path: str
    query: Mapping[str, str]
    fields: Mapping[str, bytes]  # Each is JSON as the client wrote it, cut to its limit.

    def field(self, name: str, shape: type[T]) -> T | None:
        """Decodes a field. Returns None if it is missing, was cut, or has another shape."""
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
