"""Builds the plug-in and the models once for each version of their sources, in the user's cache."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

from tests.support.waiting import program, require

HERE = Path(__file__).parent
# This is not the temporary folder, because on a tmpfs the holes of a mapped model would become real RAM.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vrammon-tests")


def plugin():
    """Returns the path of the plug-in."""
    compiler = program("gcc")

    def compile_into(folder):
        options = ["-std=gnu11", "-O1", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden"]
        sources = sorted(HERE.glob("plugin/*.c"))
        subprocess.run([compiler, *options, "-o", folder / "libsoftgpu.so", *sources, "-ldl"], check=True)

    return cached("plugin", HERE.glob("plugin/*.[ch]"), compile_into) / "libsoftgpu.so"


def models():
    """Returns a folder that has NAME.gguf for each shape in models.py. Tests must not change it."""
    for package in ("gguf", "numpy"):
        require(find_spec(package), f"the Python package {package}")

    def write_into(folder):
        from tests.softgpu.models import SHAPES, write

        for name, shape in SHAPES.items():
            write(folder / f"{name}.gguf", shape)

    return cached("models", [HERE / "models.py"], write_into)


def cached(name, sources, build_into):
    """Returns the folder that was built from these sources. One process builds it while the others wait."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted([Path(__file__), *sources])))
    folder = CACHE / f"{name}-{digest.hexdigest()[:16]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = CACHE / f"{name}.new"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            build_into(draft)
            draft.rename(folder)
    return folder
