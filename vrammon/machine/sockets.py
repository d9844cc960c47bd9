"""The kernel's tables of TCP sockets."""

import re
import sys
from collections.abc import Iterator
from ipaddress import IPv6Address, ip_address
from typing import NamedTuple

from vrammon.machine.files import Files
from vrammon.values.addresses import Address, is_any

LISTENING = "0A"
_ENDPOINT = "(?:[0-9A-F]{8}|[0-9A-F]{32}):[0-9A-F]{4}"
# The columns are those of get_tcp4_sock() in net/ipv4/tcp_ipv4.c.
ROW = re.compile(
    rf"^ *\S+ +(?P<local>{_ENDPOINT}) +(?P<remote>\S+) +(?P<state>\S+)(?: +\S+){{3}}"
    r" +(?P<uid>[0-9]{1,10}) +\S+ +(?P<inode>[0-9]{1,19})\b",
    re.MULTILINE,
)


class TcpSocket(NamedTuple):
    local: Address
    uid: int
    inode: int

    @property
    def link(self) -> str:
        """What the link of a descriptor calls this socket."""
        return f"socket:[{self.inode}]"


def listening_sockets(files: Files) -> list[TcpSocket]:
    return [_socket(row) for row in _rows(files) if row["state"] == LISTENING]


def client_socket(files: Files, client: Address, server: Address) -> TcpSocket | None:
    """Returns the client's end of a connection, if a process of this machine has it open."""
    client_host = _plain_host(client[0])
    server_host = _plain_host(server[0])
    for row in _rows(files):
        if not row["local"].endswith(f":{client[1]:04X}") or not re.fullmatch(_ENDPOINT, row["remote"]):
            continue
        socket = _socket(row)
        remote_host, remote_port = _address(row["remote"])
        is_to_server = remote_port == server[1] and (is_any(server_host) or _plain_host(remote_host) == server_host)
        # A socket that its process has closed stays in the table for a while, without an inode and as root's.
        if is_to_server and _plain_host(socket.local[0]) == client_host and socket.inode:
            return socket
    return None


def _rows(files: Files) -> Iterator[re.Match[str]]:
    for table in ("tcp", "tcp6"):
        yield from ROW.finditer(files.text(f"proc/net/{table}") or "")


def _socket(row: re.Match[str]) -> TcpSocket:
    return TcpSocket(_address(row["local"]), int(row["uid"]), int(row["inode"]))


def _address(endpoint: str) -> Address:
    """Reads an address, which the kernel prints as 32-bit words in the machine's byte order."""
    host, _, port = endpoint.partition(":")
    words = (int(word, 16).to_bytes(4, sys.byteorder) for word in re.findall(".{8}", host))
    return str(ip_address(b"".join(words))), int(port, 16)


def _plain_host(host: str) -> str:
    """Drops an IPv6 zone, and unwraps an IPv4 address that a dual-stack socket shows as ::ffff:a.b.c.d."""
    try:
        address = ip_address(host.partition("%")[0])
    except ValueError:
        return host
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return str(address.ipv4_mapped)
    return str(address)
