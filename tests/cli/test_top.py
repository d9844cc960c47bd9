"""`top` in a pseudo-terminal, read through a terminal emulator."""

import os
import re
import select
import socket
import subprocess
import termios

import pyte
import pytest

from tests.support.machines import DGPU, HOSTILE, Card, NvidiaSmi, add_discrete, gib
from tests.support.product import quick
from tests.support.standins import Ollama
from tests.support.waiting import PATIENCE_S, eventually
from vrammon.cli.top_view import frame
from vrammon.control.messages import Done
from vrammon.launch import asking
from vrammon.machine.files import Files
from vrammon.settings import Settings

LEAVE_ALTERNATE_SCREEN, SHOW_CURSOR = b"\x1b[?1049l", b"\x1b[?25h"


class Top:
    def __init__(self, argv, terminal):
        self.ours, self.theirs = terminal
        self.screen, self.output = pyte.Screen(80, 24), b""
        self._stream, self.modes_before = pyte.ByteStream(self.screen), termios.tcgetattr(self.theirs)
        termios.tcsetwinsize(self.ours, (24, 80))
        # With the terminal as its own, so that the kernel tells it of a resize and of Ctrl-C.
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *argv],
            env=os.environ | {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs),
        )

    def text(self):
        while select.select([self.ours], [], [], 0.05)[0]:
            self.output += (chunk := os.read(self.ours, 65536))
            self._stream.feed(chunk)
        return "\n".join(line.rstrip() for line in self.screen.display)

    def wait_for(self, *patterns):
        def shown():
            text = self.text()
            return all(re.search(pattern, text) for pattern in patterns) and text

        try:
            return eventually(shown)
        except AssertionError:
            raise AssertionError(f"not all of {patterns} in:\n{self.text()}") from None

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        termios.tcsetwinsize(self.ours, (lines, columns))

    def assert_that_it_left_the_terminal_as_it_was(self):
        eventually(lambda: self.text() and self.process.poll() is not None)
        self.text()
        ending = self.output[-100:]
        assert self.process.returncode == 0 and LEAVE_ALTERNATE_SCREEN in ending and SHOW_CURSOR in ending
        assert termios.tcgetattr(self.theirs) == self.modes_before


@pytest.fixture
def start_top(product, terminal):
    started = []
    yield lambda: started.append(Top(product.argv("top"), terminal)) or started[-1]
    for top in started:
        top.process.kill()
        top.process.wait(PATIENCE_S)


def title(columns):
    return rf"\Avrammon  \d\d:\d\d:\d\d {{{columns - 25}}}q leaves\n"


def test_eight_gpus_fit_80_by_24_through_a_resize_and_a_restart_and_q_leaves(
    product, machine, card, standins, launch, start_top
):
    for bus in range(7):
        Card(machine, f"0000:1{bus}:00.0").hold("job", 16)
        machine.add_process(100 + bus, "python", {f"0000:1{bus}:00.0": gib(16, 0)})
    server = standins.start(Ollama, card)
    server.load("qwen3:14b", 9)
    daemon = product.start(quick(servers=[server.entry(gpus=[DGPU])]))
    daemon.wait_for_models(1)
    top = start_top()
    top.wait_for(r"0 AMD GPU 744c .*▄ +38% +15.0 GiB free ok", "9.0 GiB  qwen3:14b  ollama; next to be evicted")

    machine.add_process(10, HOSTILE, {DGPU: gib(14, 0)})
    card.hold("blender", 14)
    daemon.wait_for("evicted")
    launch("--need", "20G", "--wait", "1h")
    every_gpu = [rf"\n +{index} AMD GPU 744c .* GiB free" for index in range(8)]
    story = r"Waiting\n +\* +20.0 GiB  sh  \d+ s, \d+ min left; Number 1 in", r"\nEvents\n(.*\n)*.*Unloaded qwen3:14b"
    text = top.wait_for(title(80), *every_gpu, *story, r"Holders.*\n +\d  16.0 GiB  python  pid 10\d")
    assert text.count("in the queue") == 1

    top.resize(132, 40)
    top.wait_for(title(132), *every_gpu, re.escape("[bold red]\\x1b[31m"))
    top.resize(80, 16)
    top.wait_for(title(80), *every_gpu, r"\nHolders  and \d more\n", r"\nEvents\n.+\Z")
    top.resize(50, 6)
    top.wait_for(title(50), r"\n +and 4 more\Z")
    top.resize(80, 24)
    daemon.stop()
    top.wait_for(title(80), *every_gpu, "No daemon is watching")
    product.start()
    top.wait_for(title(80), *every_gpu, "Unloaded qwen3:14b", r"\A(?!(.*\n)*No daemon)")
    os.write(top.ours, b"q")
    top.assert_that_it_left_the_terminal_as_it_was()


@pytest.mark.parametrize("how", ["q", "Ctrl-C", "SIGTERM"])
def test_without_a_daemon_it_reads_the_machine_and_any_end_restores_the_terminal(card, start_top, how):
    top = start_top()
    top.wait_for("24.0 GiB free", "No daemon is watching")
    top.process.terminate() if how == "SIGTERM" else os.write(top.ours, b"q" if how == "q" else b"\x03")
    top.assert_that_it_left_the_terminal_as_it_was()


def test_q_leaves_while_a_daemon_keeps_it_waiting(product, card, folder, start_top):
    product.configure({"control_socket": str(folder / "stuck.sock")})
    with socket.create_server(str(folder / "stuck.sock"), family=socket.AF_UNIX) as daemon:
        daemon.settimeout(PATIENCE_S)
        top = start_top()
        with daemon.accept()[0]:
            os.write(top.ours, b"q")
            top.assert_that_it_left_the_terminal_as_it_was()
    assert b"does not answer" not in top.output


def test_without_a_terminal_it_names_status(commands, card):
    done = commands.run("top")
    assert done.returncode == 2 and "`vrammon status`" in done.stderr


@pytest.fixture
def overview(machine):
    for bus in range(8):
        add_discrete(machine, f"0000:1{bus}:00.0", used=3 * bus, partitions=8)
    (machine.root / "sys/bus/pci/devices/0000:10:00.0/mem_info_vram_used").unlink()
    status = asking.status(Files(machine.root), Settings(), print)
    return Done(status=status, trends={"0000:17:00.0": [(6, 0.0), (4, None), (2, 0.5), (0, 1.0)]})


@pytest.mark.parametrize("is_ascii", [False, True])
def test_no_frame_is_larger_than_its_terminal(overview, is_ascii):
    for width, height in [(1, 1), (5, 2), (20, 3), (44, 9), (60, 10), (80, 24), (400, 100)]:
        lines = frame(overview, "a notice", width, height, is_ascii).plain.splitlines()
        assert len(lines) <= height and max(map(len, lines)) <= width
        assert "".join(lines).isascii() or not is_ascii


def test_a_trend_has_a_gap_where_memory_was_unknown_and_the_columns_stay_in_line(overview):
    lines = frame(overview, "", 80, 24, False).plain.splitlines()[1:9]
    assert lines[0].split()[-2:] == ["unknown", "unreadable"] and "▁ ▅█  88%" in lines[7]
    assert len({line.index("free") for line in lines[1:]}) == 1 and lines[7].endswith("warning")


def test_two_vendors_first_devices_are_told_apart(machine, card):
    NvidiaSmi(machine).add()
    machine.add_process(10, "blender", {DGPU: gib(8, 0)})
    card.hold("blender", 8)
    status = asking.status(Files(machine.root), Settings(), print)
    text = frame(Done(status=status), "", 80, 24, False).plain
    assert re.search(r"amd 0 +8.0 GiB  blender", text) and re.search(r"nvidia 0 +434 MiB  driver", text)
