"""What the tests of every way to install have in common."""

import os
import subprocess

from tests.support.product import REPOSITORY, http

CALLING_MAKE = ("MAKEFLAGS", "MAKELEVEL", "ARGS", "DESTDIR", "PREFIX")


def run(*argv, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in CALLING_MAKE}
    environment |= {name: str(value) for name, value in variables.items()}
    return subprocess.run(argv, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def succeed(*argv, **options):
    done = run(*argv, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def make(*arguments, **variables):
    return succeed("make", "--silent", "-C", REPOSITORY, *arguments, **variables)


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def chat_through_the_gate(status, prompt="hello"):
    """The HTTP status of a request for the model `chat`, at the first server's gate."""
    return http(f"{status['servers'][0]['gate']}/api/generate", {"model": "chat", "prompt": prompt})[0]
