"""Hosts and ports."""

from contextlib import suppress
from ipaddress import ip_address

Address = tuple[str, int]

DOCKERS_BRIDGE = "172.17.0.1"  # Containers reach the host here, unless Docker has been told otherwise.


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower().rstrip(".") == "localhost"


def is_any(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def overlap(one: Address, other: Address) -> bool:
    """Whether a connection to one may arrive at the other."""
    hosts = {"127.0.0.1" if host == "localhost" else host for host in (one[0].lower(), other[0].lower())}
    wildcard_and_local = any(map(is_any, hosts)) and all(is_any(host) or is_loopback(host) for host in hosts)
    return one[1] == other[1] != 0 and (len(hosts) == 1 or wildcard_and_local)


def clash(one: Address, other: Address) -> bool:
    """Whether two addresses of this machine cannot both be listened on. IPv4 and IPv6 are listened on apart."""
    if one[1] != other[1] or (":" in one[0]) != (":" in other[0]):
        return False
    return one == other or overlap(one, other) or (one[1] != 0 and (is_any(one[0]) or is_any(other[0])))


def address_text(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
