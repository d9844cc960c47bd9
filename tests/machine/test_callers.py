"""Which command a client belongs to, with real processes and sockets."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from vrammon.machine.callers import caller_among
from vrammon.machine.files import THIS_MACHINE, Files
from vrammon.machine.identity import command_of
from vrammon.values.saved import Command

# Each script runs until its input is closed.
CALL = "import socket, sys; held = socket.create_connection((sys.argv[1], int(sys.argv[2]))); sys.stdin.read()"
WRAP = "import subprocess, sys; subprocess.run([sys.executable, '-Sc', *sys.argv[1:]])"
IDLE = "import sys; sys.stdin.read()"


class Hiding(Files):
    """This machine as another user sees it, to whom some of a process's folders are closed."""

    def __init__(self, *folders):
        super().__init__()
        self.folders = folders

    def names(self, path):
        if path.rpartition("/")[2] in self.folders:
            raise PermissionError(path)
        return super().names(path)


class OfAnotherUser(Hiding):
    def read(self, path):
        if path.endswith("/status"):
            return "Uid:\t54321\t54321\t54321\t54321\n"
        return super().read(path)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack):
    def start(*arguments):
        process = subprocess.Popen([sys.executable, "-Sc", *map(str, arguments)], stdin=subprocess.PIPE)
        return command_of(stack.enter_context(process).pid)

    return start


@pytest.fixture
def gate(stack):
    return stack.enter_context(socket.create_server(("127.0.0.1", 0)))


def accept(stack, listener):
    """Returns the client's address and the gate's, as a gate sees them."""
    listener.settimeout(60)
    connection, client = listener.accept()
    return client[:2], stack.enter_context(connection).getsockname()[:2]


@pytest.mark.parametrize("wrappers", [0, 2], ids=["its own process", "a descendant"])
@pytest.mark.parametrize("files", [THIS_MACHINE, Hiding("fd")], ids=["by links", "by fdinfo"])
def test_a_client_belongs_to_the_command_that_started_it(stack, start, gate, files, wrappers):
    caller = start(*[WRAP] * wrappers, CALL, *gate.getsockname())
    bystander = start(IDLE)
    assert caller_among(files, *accept(stack, gate), [bystander, caller]) == caller


@pytest.mark.parametrize("files", [THIS_MACHINE, Hiding("fd")], ids=["by links", "by fdinfo"])
def test_another_client_of_the_same_user_belongs_to_none(stack, start, gate, files):
    bystander = start(IDLE)
    start(CALL, *gate.getsockname())
    assert caller_among(files, *accept(stack, gate), [bystander]) is None


def test_of_nested_commands_the_inner_one_is_the_caller(stack, start, gate):
    outer = command_of(os.getpid())
    inner = start(CALL, *gate.getsockname())
    assert caller_among(THIS_MACHINE, *accept(stack, gate), [outer, inner]) == inner


def test_where_descriptors_are_hidden_the_user_decides(stack, start, gate):
    command = start(IDLE)
    stack.enter_context(socket.create_connection(gate.getsockname()))
    addresses = accept(stack, gate)
    assert caller_among(Hiding("fd", "fdinfo"), *addresses, [command]) == command
    assert caller_among(OfAnotherUser("fd", "fdinfo"), *addresses, [command]) is None


def test_a_client_on_another_machine_belongs_to_none(stack, start, gate):
    command = start(CALL, *gate.getsockname())
    (_, port), gate_address = accept(stack, gate)
    remote = ("192.0.2.7", port)  # This is only looked up in the kernel's table.
    assert caller_among(Hiding("fd", "fdinfo"), remote, gate_address, [command]) is None


def test_a_reused_pid_is_not_the_command(stack, start, gate):
    command = start(CALL, *gate.getsockname())
    earlier = Command(command.pid, command.started - 1)
    assert caller_among(THIS_MACHINE, *accept(stack, gate), [earlier]) is None


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_a_client_whose_socket_is_ipv6_may_reach_an_ipv4_gate(stack, start, gate):
    command = start(CALL, "::ffff:127.0.0.1", gate.getsockname()[1])
    assert caller_among(THIS_MACHINE, *accept(stack, gate), [command]) == command


def test_the_gate_may_be_named_by_its_wildcard_and_the_client_in_mapped_form(stack, start, gate):
    command = start(CALL, *gate.getsockname())
    (_, client_port), (_, gate_port) = accept(stack, gate)
    assert caller_among(THIS_MACHINE, ("::ffff:127.0.0.1", client_port), ("::", gate_port), [command]) == command
