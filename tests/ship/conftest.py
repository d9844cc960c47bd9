import os
import shutil
import sys
import tomllib

import pytest

from tests.ship.steps import make, succeed
from tests.support.private_systemd import booted
from tests.support.product import REPOSITORY
from tests.support.standins import Ollama
from tests.support.waiting import program, require


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """The working tree as a repository of its own, so that a test sees no file that git would not."""
    folder = tmp_path_factory.mktemp("clone")
    listed = succeed("git", "-C", REPOSITORY, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in (name for name in listed.split("\0") if name and os.path.lexists(REPOSITORY / name)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, folder / name, follow_symlinks=False)
    identity = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-verify", "--message=test"]):
        succeed("git", "-C", folder, *arguments)
    return folder


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    """Whatever building and installing needs, fetched once, for the Python that a service gets and for this one."""
    folder = tmp_path_factory.mktemp("wheels")
    pip = sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder, "--only-binary=:all:"
    versions = (succeed(python, "-V").split()[1].rpartition(".")[0] for python in ("/usr/bin/python3", sys.executable))
    wanted = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    wanted = [*wanted["project"]["dependencies"], *wanted["build-system"]["requires"], "pip"]
    for version in set(versions):
        succeed(*pip, "--python-version", version, "--constraint", REPOSITORY / "requirements.lock", *wanted)
    return folder


@pytest.fixture(scope="session")
def offline(wheels):
    """Variables with which pip and uv take those and nothing else."""
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "UV_FIND_LINKS": str(wheels), "UV_OFFLINE": "1"}


@pytest.fixture(scope="session")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage")
    make("install", f"DESTDIR={folder}")
    return folder


@pytest.fixture
def systemd(folder, card):
    require(os.geteuid() == 0, "root, to make namespaces")
    program("systemctl")
    with booted(folder) as systemd:
        yield systemd
        assert "internal error" not in systemd.log and "Traceback" not in systemd.log


@pytest.fixture
def ollama_under_systemd(systemd, card, standins):
    """A stand-in, and a process that looks like its own. That has no socket, as when it may not be looked into."""
    ollama = systemd.in_its_network(lambda: standins.start(Ollama, card))
    ollama.offered["chat"] = 6
    systemd.put("serve", "sleep infinity; exit")
    systemd.put(
        "systemd/system/ollama.service", "[Service]\nType=exec\nWorkingDirectory=/etc\nExecStart=/opt/ollama serve"
    )
    systemd.out("cp", "/bin/sh", "/opt/ollama")
    systemd.out("systemctl", "start", "ollama")
    return ollama
