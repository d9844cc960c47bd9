"""The parts of Ollama's replies that vrammon reads."""

import re
from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from vrammon.servers.http_adapter import Bytes, Name
from vrammon.servers.ollama import options
from vrammon.servers.ollama.names import is_in_the_cloud

Dimension = Annotated[int, Meta(ge=0, le=2**32)]


class Entry(Struct):
    """A model in /api/ps or /api/tags."""

    name: Name
    size: Bytes | None = None
    size_vram: Bytes | None = None
    digest: str = ""
    expires_at: datetime | None = None
    context_length: int | None = None
    remote_host: str = ""

    @property
    def is_in_the_cloud(self) -> bool:
        return bool(self.remote_host) or is_in_the_cloud(self.name)


class Models(Struct):
    models: list[Entry] | None


class Version(Struct):
    version: str


class Tensor(Struct):
    name: str
    type: str = ""
    shape: Annotated[list[Dimension], Meta(max_length=8)] | None = None


class Details(Struct):
    family: str = ""


class Shown(Struct):
    """The reply of /api/show."""

    modelfile: str = ""
    parameters: str = ""
    details: Details = field(default_factory=Details)
    model_info: dict[str, Any] | None = None
    projector_info: dict[str, Any] | None = None
    tensors: list[Tensor] | None = None
    capabilities: list[str] | None = None  # Ollama lists them from version 0.6.4.
    remote_host: str = ""

    @property
    def weights(self) -> str | None:
        blob = re.search(r"^FROM .*/(sha256-[0-9a-f]{64})$", self.modelfile, re.MULTILINE)
        return blob[1] if blob else None

    @property
    def options(self) -> options.Options:
        return options.from_text(self.parameters)


class Done(Struct):
    done_reason: str = "unload"
