"""Finds the files that llama.cpp's router would load for a model. Everything here blocks."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vrammon.servers.estimates import gguf, processes
from vrammon.servers.estimates.processes import ServerProcess
from vrammon.servers.llamacpp.arguments import VARIABLES, Arguments

DEFAULT_PORT = 8080
# The first of these that is set leads to the download cache, as in llama.cpp's common/hf-cache.cpp.
CACHE_FOLDERS = {
    "LLAMA_CACHE": "",
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
    "HOME": ".cache/huggingface/hub",
}
DEFAULT_QUANTISATIONS = ("Q4_K_M", "Q8_0")  # A repository without a tag gives one of these, or else its first model.
NOT_A_MODEL = re.compile(r"mmproj|imatrix|-(?!00001)[0-9]{5}-of-[0-9]{5}\.gguf$")


class Files(NamedTuple):
    model: gguf.Header
    draft: gguf.Header | None = None
    projector: gguf.Header | None = None


def find_router(port: int | None) -> ServerProcess | None:
    def is_it(process: ServerProcess) -> bool:
        return (Arguments(process.argv, process.environment).number("PORT") or DEFAULT_PORT) == port

    return processes.find("llama-server", re.compile("|".join([VARIABLES, *CACHE_FOLDERS])), is_it)


def read_files(arguments: Arguments, router: ServerProcess | None) -> Files | None:
    """Returns the headers of a model's files, or None if any of them cannot be found or read."""
    with suppress(OSError):
        paths = _paths(arguments, router)
        headers = {role: gguf.read_model(path) for role, path in paths.items()}
        if all(headers.values()) and (model := headers.get("model")):
            return Files(model, headers.get("draft"), headers.get("projector"))
    return None


def _paths(arguments: Arguments, router: ServerProcess | None) -> dict[str, str]:
    paths = {}
    if repository := arguments.text("HF_REPO"):
        cached = _cached_files(repository, router)
        paths["model"] = _choose_model(cached, repository, arguments.text("HF_FILE"))
        projectors = [file for file in cached if "mmproj" in file.name]
        if projectors and arguments.switch("MMPROJ_AUTO", default=True):
            # Only the one that it chose is downloaded, unless another program shares the cache.
            paths["projector"] = str(max(projectors, key=os.path.getsize))
    if repository := arguments.text("SPEC_DRAFT_HF_REPO"):
        paths["draft"] = _choose_model(_cached_files(repository, router), repository)
    for role, option in (("model", "MODEL"), ("draft", "SPEC_DRAFT_MODEL"), ("projector", "MMPROJ")):
        if path := arguments.text(option):
            paths[role] = _locate(path, router)
    return paths


def _locate(path: str, router: ServerProcess | None) -> str:
    if router and os.path.exists(router.locate(path)):
        return router.locate(path)
    # A relative path would be taken from vrammon's own folder, where it may name another file.
    if not os.path.isabs(path):
        raise FileNotFoundError(path)
    return path


def _cached_files(repository: str, router: ServerProcess | None) -> list[Path]:
    """Lists the GGUF files of a repository's current revision in the router's download cache."""
    # A router that cannot be seen may share vrammon's cache. A copy of the repository there has the same files.
    environment = router.environment if router else os.environ
    caches = [os.path.join(environment[name], rest) for name, rest in CACHE_FOLDERS.items() if environment.get(name)]
    if not caches:
        raise FileNotFoundError(repository)
    name = repository.partition(":")[0].replace("/", "--")
    folder = Path(_locate(caches[0], router), f"models--{name}")
    branches = sorted((folder / "refs").iterdir(), key=lambda branch: branch.name != "main")
    revisions = [branch.read_text(errors="replace").strip() for branch in branches if branch.is_file()]
    return sorted((folder / "snapshots" / revisions[0]).rglob("*.gguf")) if revisions else []


def _choose_model(cached: list[Path], repository: str, file_name: str = "") -> str:
    tag = repository.partition(":")[2]
    if file_name:
        patterns = [f"^{re.escape(os.path.basename(file_name))}$"]
    elif tag:
        patterns = [f"{re.escape(tag)}[.-]"]
    else:
        patterns = [*(f"{each}[.-]" for each in DEFAULT_QUANTISATIONS), ""]
    for pattern in patterns:
        for file in cached:
            if re.search(pattern, file.name, re.IGNORECASE) and not NOT_A_MODEL.search(file.name):
                return str(file)
    raise FileNotFoundError(repository)
