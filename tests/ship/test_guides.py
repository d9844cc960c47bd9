"""Follows the guides as a new user would: each command as it is written, beside the real servers under systemd.

Only the `console` blocks are run. The program comes from `make install`, and test_install.py covers `pipx install`.
"""

import time

import pytest

from tests.ship.transcripts import as_shown, steps_of
from tests.softgpu.home_server import home_server
from tests.support.product import REPOSITORY
from tests.support.waiting import PATIENCE_S

pytestmark = [pytest.mark.shipping, pytest.mark.timeout(900)]

# Each of these begins on the machine that the one before it leaves.
GUIDES = ("getting-started", "keep-addresses", "games-and-training", "troubleshooting")
# A person takes some seconds between commands. The test repeats these instead, since they change nothing.
ONLY_LOOKING = ("vrammon status", "vrammon history", "vrammon doctor", "ollama ps")
ANSWER_TO_SETUP = "y\n"
LIFE_S = 900


def follow(server, step):
    deadline = time.monotonic() + PATIENCE_S
    done = server.run(step.command, ANSWER_TO_SETUP if "setup" in step.command else "")
    while not step.shows(done.stdout) and step.command.startswith(ONLY_LOOKING) and time.monotonic() < deadline:
        time.sleep(0.5)
        done = server.run(step.command)
    print(f"$ {step.command}\n{as_shown(done.stdout)}")
    return done


def test_each_command_prints_what_its_guide_shows(folder, stage):
    differences = []
    with home_server(folder, stage, life_s=LIFE_S) as server:
        for guide in GUIDES:
            steps = steps_of(REPOSITORY / f"docs/guides/{guide}.md")
            assert steps, guide
            for step in steps:
                done = follow(server, step)
                has_failed_silently = done.returncode != 0 and not step.output
                if has_failed_silently or not step.shows(done.stdout):
                    differences.append(f"{guide}: $ {step.command} [status {done.returncode}]\n{as_shown(done.stdout)}")
        log = server.systemd.log

    assert not differences, "\n\n".join(differences)
    assert "internal error" not in log
    assert "Traceback" not in log
