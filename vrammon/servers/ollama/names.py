"""The spellings of a model's name that Ollama accepts."""


def full_name(name: str) -> str:
    short = name.lower().removesuffix(":local").removeprefix("registry.ollama.ai/").removeprefix("library/")
    return short if ":" in short.rpartition("/")[2] else f"{short}:latest"


def spellings(names: list[str]) -> tuple[str, ...]:
    every = (each for name in names for each in (name, name.removesuffix(":latest"), full_name(name)))
    return tuple(dict.fromkeys(every))


def is_in_the_cloud(name: str) -> bool:
    """Whether the name's tag marks a cloud model. The rest of the name never does."""
    tag = full_name(name).rpartition(":")[2]
    return tag == "cloud" or tag.endswith("-cloud")
