"""What the tests of every way to install have in common."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.support.product import REPOSITORY, http
from tests.support.restarts import WAITING_FOR_ANSWERS, Chat, Poller

CALLING_MAKE = ("MAKEFLAGS", "MAKELEVEL", "ARGS", "DESTDIR", "PREFIX")
# What `setup` of an earlier release left in /etc/sysusers.d, for a user who has since been taken out of the group.
OLD_USERS = 'u vrammon - "vrammon GPU memory monitor" /var/lib/vrammon\nm stranger vrammon\n'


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


def cuts_nothing(systemd, ollama, status, restart):
    """Calls `restart` during a streamed answer, beside two clients that ask every 50 ms, and checks all three."""
    gate = status["servers"][0]["gate"]
    waits_before = systemd.log.count(WAITING_FOR_ANSWERS)
    chat = systemd.in_its_network(lambda: Chat(ollama, gate))
    with (
        closing(systemd.in_its_network(lambda: Poller(gate))) as connecting,
        closing(systemd.in_its_network(lambda: Poller(gate, keeps_alive=True))) as connected,
        ThreadPoolExecutor(1) as thread,
    ):
        restarting = thread.submit(restart)
        while systemd.log.count(WAITING_FOR_ANSWERS) == waits_before and not restarting.done():
            connecting.wait_for_more()
        connected.wait_for_more()
        assert not restarting.done(), restarting.result()
        assert chat.finish().is_whole
        restarting.result()
        connecting.wait_for_more()
        connected.wait_for_more()
    assert (connecting.failures, connected.failures) == ([], [])
    assert "cut running answers" not in systemd.log
