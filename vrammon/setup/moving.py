"""Says how to give a gate its server's port, so that the server's clients can stay as they are."""

from collections.abc import Iterator, Mapping

from vrammon.discovery.containers import describe_container
from vrammon.servers import KINDS
from vrammon.servers.http_adapter import HttpAdapter
from vrammon.settings import units
from vrammon.setup.proposal import Survey
from vrammon.values.addresses import DOCKERS_BRIDGE, address_text, is_any
from vrammon.values.hardware import Process


def how_to_swap_ports(name: str, entry: Mapping[str, object], survey: Survey) -> Iterator[str]:
    """Yields the steps. For a service outside a container it yields none, since its options are not known."""
    port = units.url_address(str(entry["url"]))[1]
    gate_port = int(str(entry["gate"]).rpartition(":")[2])
    process, host = _process_and_host(entry, survey, port)
    published = _published_port(process, host, port)
    if published:
        host, inner_port = published
        last_steps = _in_a_container(port, gate_port, inner_port, host)
    elif entry["kind"] != "service":
        last_steps = _on_the_host(name, str(entry["kind"]), gate_port, host)
    else:
        return
    yield f"  Or leave the clients as they are, and give the gate port {port} instead:"
    yield f"  1. Stop {name}."
    yield "  2. Swap the two ports in its entry, and run `vrammon setup` again."
    if host != units.LOOPBACK:
        yield f'     For the clients that it has now, the gate must read "{address_text((host, port))}".'
    yield from last_steps


def _process_and_host(entry: Mapping[str, object], survey: Survey, port: int) -> tuple[Process, str]:
    """Returns the entry's process, and the address at which its port is open now."""
    if entry["kind"] == "service":
        offer = next(each for each in survey.offers if each.entry and each.entry["url"] == entry["url"])
        return offer.process, units.LOOPBACK
    sighting = next(each.sighting for each in survey.found if each.url == entry["url"])
    return sighting.process, sighting.hosts[port]


def _published_port(process: Process, host: str, port: int) -> tuple[str, int | None] | None:
    """Returns the host's address and the container's own port, or None if the port is not a published one."""
    if not process.container:
        return None
    container = describe_container(process.container)
    if container is None:  # This user may not ask Docker, but most containers publish their ports.
        return host, None
    for inner, bindings in (container.ports or {}).items():
        for binding in bindings or []:
            if binding.port == port and inner.endswith("/tcp"):
                return binding.host or "0.0.0.0", int(inner.removesuffix("/tcp"))
    return None  # It shares the host's network.


def _in_a_container(port: int, gate_port: int, inner_port: int | None, host: str) -> Iterator[str]:
    inner = inner_port or "PORT_INSIDE"
    yield f'  3. Create its container again with `ports: ["{units.LOOPBACK}:{gate_port}:{inner}"]`'
    yield f"     in its Compose file, or with `-p {units.LOOPBACK}:{gate_port}:{inner}`."
    yield "  Another container that calls it by name bypasses the gate. Point that one at"
    yield f'  http://host.docker.internal:{port}, with `extra_hosts: ["host.docker.internal:host-gateway"]`.'
    if not is_any(host):
        yield f'  For that, make `gate` a list, and add "{DOCKERS_BRIDGE}:{port}" to it.'


def _on_the_host(name: str, kind: str, gate_port: int, host: str) -> Iterator[str]:
    adapter = KINDS[kind]
    assert issubclass(adapter, HttpAdapter)
    # It keeps its host. An Ollama that moved to loopback would refuse the clients that use a host name.
    setting = adapter.port_setting.format(port=gate_port, address=address_text((host, gate_port)))
    yield f"  3. Start {name} with {setting}"
