import subprocess

import pytest

from tests.support.in_process import Commands


@pytest.fixture
def commands(product):
    return Commands(product)


@pytest.fixture
def launch(product):
    """Starts `vrammon exec` around a command that prints its mask, and runs until its input ends."""
    started = []

    def start(*options):
        argv = product.argv("exec", *options, "--", "sh", "-c", "echo $HIP_VISIBLE_DEVICES; exec cat")
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen(argv, text=True, **pipes))
        return started[-1]

    yield start
    for command in started:
        with command:
            command.kill()
