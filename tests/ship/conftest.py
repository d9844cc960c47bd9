import subprocess

import pytest

from tests.support.product import REPOSITORY


@pytest.fixture(scope="session")
def make():
    def run(target, **variables):
        argv = ["make", "-C", REPOSITORY, target, *(f"{name}={value}" for name, value in variables.items())]
        done = subprocess.run(argv, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


@pytest.fixture(scope="session")
def stage(make, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage")
    make("install", DESTDIR=folder)
    return folder
