"""Finds the running command that a TCP client of a gate belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

from vrammon.machine.files import Files, whole_number
from vrammon.machine.identity import parent_of, started_at, uid_of
from vrammon.machine.sockets import TcpSocket, client_socket
from vrammon.values.addresses import Address
from vrammon.values.saved import Command

INODE = re.compile(r"^ino:\s+([0-9]{1,19})$", re.MULTILINE)  # In fdinfo since Linux 5.14.


def caller_among(
    files: Files, client_address: Address, gate_address: Address, commands: Iterable[Command]
) -> Command | None:
    """Returns the command whose process, or a descendant of it, holds the client's end of a connection. This blocks.

    A process whose descriptors cannot be seen is taken for the caller if its user opened the socket.
    A client on another machine, or in another network namespace, belongs to no command.
    """
    running = [command for command in commands if started_at(files, command.pid) == command.started]
    if not running:
        return None
    socket = client_socket(files, client_address, gate_address)
    if socket is None:
        return None

    children = _children_by_parent(files)
    same_user: Command | None = None
    # The newest comes first, because one command may have been launched by another.
    for command in sorted(running, key=lambda each: (each.started, each.pid), reverse=True):
        for pid in _family(command.pid, children):
            is_holder = _holds(files, pid, socket)
            if is_holder:
                return command
            if is_holder is None and same_user is None and uid_of(files, pid) == socket.uid:
                same_user = command
    return same_user


def _children_by_parent(files: Files) -> Mapping[int | None, list[int]]:
    children = defaultdict(list)
    for pid in filter(None, map(whole_number, files.listing("proc"))):
        children[parent_of(files, pid)].append(pid)
    return children


def _family(pid: int, children: Mapping[int | None, list[int]]) -> list[int]:
    """Returns a process and its descendants."""
    members = [pid]
    for member in members:
        # A pid that was reused while the processes were read could otherwise close a circle.
        members += [child for child in children.get(member, []) if child != pid]
    return members


def _holds(files: Files, pid: int, socket: TcpSocket) -> bool | None:
    """Whether the process has this socket open, or None if its descriptors cannot be seen."""
    if started_at(files, pid) is None:
        return False  # It has ended. A zombie's descriptors look forbidden, but it has none.
    try:
        return socket.link in _link_targets(files, pid)
    except PermissionError:
        return _holds_by_fdinfo(files, pid, socket)
    except OSError:
        return False


def _link_targets(files: Files, pid: int) -> set[str]:
    targets = set()
    for descriptor in files.names(f"proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            targets.add(files.link(f"proc/{pid}/fd/{descriptor}"))
    return targets


def _holds_by_fdinfo(files: Files, pid: int, socket: TcpSocket) -> bool | None:
    """Looks in fdinfo/, which CAP_SYS_PTRACE opens although fd/ stays closed."""
    inodes = set()
    for descriptor in files.listing(f"proc/{pid}/fdinfo"):
        inodes.update(INODE.findall(files.text(f"proc/{pid}/fdinfo/{descriptor}") or ""))
    if not inodes:
        return None
    return str(socket.inode) in inodes
