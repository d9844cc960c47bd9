"""What Lemonade's catalogue says about a model: its type, its device, and the model behind an alias."""

from collections.abc import Collection, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from vrammon.servers.http_adapter import Name
from vrammon.values.models import Placement
from vrammon.values.text import GIB

CPU_RECIPES = ("kokoro", "moonshine", "onnxruntime")
NPU_AND_CLOUD_RECIPES = ("cloud", "flm", "ryzenai-llm", "ryzenai-vision")
# The first of these labels that a model has decides its type. Without any, it is an "llm".
TYPE_BY_LABEL = {
    "chat": "llm",
    "embeddings": "embedding",
    "embedding": "embedding",
    "reranking": "reranking",
    "transcription": "transcription",
    "audio": "audio",
    "image": "image",
    "tts": "tts",
    "audio-generation": "audio-generation",
    "classification": "classification",
    "classifier": "classification",
    "3d": "mesh",
}


class Offered(Struct):
    id: Name
    recipe: str = ""
    checkpoint: str = ""
    size: Annotated[float, Meta(ge=0, le=1e6)] | None = None  # In GB.
    labels: list[str] = []
    components: list[str] = []
    recipe_options: dict[str, Any] = {}

    @property
    def weights_bytes(self) -> int | None:
        return int(self.size * GIB) if self.size else None

    @property
    def type(self) -> str:
        return next((kind for label, kind in TYPE_BY_LABEL.items() if label in self.labels), "llm")

    @property
    def device(self) -> Placement:
        backends = [value for name, value in self.recipe_options.items() if name.endswith("_backend")]
        if self.recipe in NPU_AND_CLOUD_RECIPES or "npu" in backends:
            return "elsewhere"
        if self.recipe in CPU_RECIPES or "cpu" in backends:
            return "cpu"
        return "gpu"

    @property
    def sizes_its_context(self) -> bool:
        """Whether Lemonade chooses its context by what is free."""
        context = self.recipe_options.get("ctx_size")
        is_set = isinstance(context, int) and context > 0
        return self.recipe == "llamacpp" and self.type == "llm" and not is_set


class Catalogue(Struct):
    data: list[Offered]

    def find(self, name: str) -> Offered | None:
        return next((model for model in self.data if model.id == name), None)

    def target_of(self, model: Offered, loaded: Collection[str]) -> Offered:
        """Returns the model that an alias stands for. Any other model stands for itself."""
        if model.id in loaded:
            return model
        originals = self._originals_of(model)
        loaded_originals = [each for each in originals if each.id in loaded]
        return next(iter(loaded_originals or originals), model)

    def aliases_of(self, name: str, loaded: Collection[str]) -> list[str]:
        return [model.id for model in self._copies() if model.id != name and self.target_of(model, loaded).id == name]

    def _originals_of(self, model: Offered) -> list[Offered]:
        is_real = self.find(model.id) is not None and model not in self._copies()
        if is_real:
            return []
        return [each for each in self.data if _is_copy(model, each)]

    def _copies(self) -> Sequence[Offered]:
        """Returns the aliases. Nothing marks one, but each repeats its target's entry, and they follow the models."""
        start = len(self.data)
        while start and any(_is_copy(self.data[start - 1], each) for each in self.data[: start - 1]):
            start -= 1
        return self.data[start:]


def _is_copy(model: Offered, other: Offered) -> bool:
    if model.id == other.id or model.checkpoint != other.checkpoint or not (model.checkpoint or model.components):
        return False
    return structs.replace(model, id=other.id) == other
