"""Finds a Python whose PyTorch sees a GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

SERVER = str(Path(__file__).with_name("torch_server.py"))
IMPORT_S = 60
HINT = "name a Python whose PyTorch sees the GPU: TORCH_PYTHON=/path/to/venv/bin/python make test-gpu"


class Skip(Exception):
    pass


class Torch(NamedTuple):
    python: str
    vendor: str
    version: str


def pythons():
    if named := os.environ.get("TORCH_PYTHON"):
        return [os.path.expanduser(named)]
    prefixes = filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
    folders = [*(f"{prefix}/bin" for prefix in prefixes), *os.get_exec_path()]
    found = (shutil.which("python3", path=folder) for folder in folders)
    return list(dict.fromkeys([*filter(None, found), sys.executable]))


def find_torch():
    reasons = []
    for python in pythons():
        try:
            done = subprocess.run([python, SERVER], capture_output=True, text=True, timeout=IMPORT_S)
        except (OSError, subprocess.TimeoutExpired) as error:
            reasons.append(f"{python} does not run: {error}")
            continue
        if done.returncode == 0:
            facts = facts_in(done.stdout.splitlines())
            if facts and facts["vendor"]:
                return Torch(python, facts["vendor"], facts["version"])
            reasons.append(f"{python} has {facts['version']}" if facts else f"{python} is no Python")
        elif "No module named 'torch'" not in done.stderr:
            reasons.append(f"{python} cannot import PyTorch: {done.stderr.strip().rpartition(chr(10))[2]}")
    raise Skip(f"{'; '.join(reasons) or 'no PyTorch was found'}; {HINT}")


def facts_in(lines):
    """A runtime may print lines of its own."""
    return next((json.loads(line) for line in lines if line.startswith('{"vendor"')), None)
