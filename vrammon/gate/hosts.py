"""Lets clients that use a host name reach a server which, like Ollama on loopback, answers only to its own."""

from ipaddress import ip_address
from urllib.parse import urlsplit

from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from vrammon.values.addresses import is_loopback
from vrammon.values.models import ServerSettings


def headers_for(server: ServerSettings, request: web.BaseRequest) -> CIMultiDictProxy[str]:
    """Returns the request's headers, with the server's own Host in place of a name that is in its `hosts`."""
    # The server checks the name to stop DNS rebinding, so no other name may be replaced.
    if not server.hosts or _host_of(request) not in server.hosts:
        return request.headers
    headers = CIMultiDict(request.headers)
    headers["Host"] = urlsplit(server.url).netloc
    return CIMultiDictProxy(headers)


def is_refused_for_its_host(server: ServerSettings, request: web.BaseRequest, reply: web.StreamResponse) -> bool:
    """Whether the reply is the empty 403 that Ollama gives to a host name that it does not know."""
    if reply.status != 403 or reply.content_length != 0:
        return False
    host = _host_of(request)
    return _is_name(host) and not is_loopback(host) and host not in server.hosts


def _host_of(request: web.BaseRequest) -> str:
    """Returns the Host header without its port, in the form that `hosts` has."""
    host, colon, port = request.headers.get("Host", "").rpartition(":")
    if not colon or not port.isdecimal():
        host = request.headers.get("Host", "")
    return host.lower().removesuffix(".").removeprefix("[").removesuffix("]")


def _is_name(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return bool(host)
    return False
