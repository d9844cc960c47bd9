"""Values as people type them. Each parser raises ValueError with what would be right."""

import re
from decimal import Decimal
from ipaddress import ip_address
from urllib.parse import urlsplit

NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
SIZE_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
MAX_SIZE = 2**60
TIME_UNITS = {
    name: seconds
    for names, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", 60.0),
        ("h hr hour hours", 3600.0),
        ("d day days", 86400.0),
    )
    for name in names.split()
}
YES, NO = ("true", "yes", "on"), ("false", "no", "off")
LOOPBACK = "127.0.0.1"
MAX_HOST_LENGTH = 253


def size(text: str) -> int:
    match = re.fullmatch(rf"({NUMBER})\s*([a-z]*)", text.strip().lower())
    if not match or (match[2] and match[2] not in SIZE_UNITS):
        raise ValueError(f"{text!r} is not a size; write it like 512MiB, 1.5GiB or 2GB")
    if not match[2] and Decimal(match[1]):
        forms = f"{match[1]}B" if Decimal(match[1]) >= 2**20 else f"{match[1]}MiB or {match[1]}GiB"
        raise ValueError(f"{text!r} needs a unit, such as {forms}")
    value = int(Decimal(match[1]) * SIZE_UNITS[match[2] or "b"])
    if value > MAX_SIZE:
        raise ValueError(f"{text!r} is more than any machine has; write it like 20GiB")
    return value


def ratio(text: str) -> float:
    match = re.fullmatch(rf"({NUMBER})\s*(%?)", text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a ratio; write it like 90%, 0.9 or 90")
    number = Decimal(match[1])
    if not match[2] and 1 <= number < 2:
        raise ValueError(f"{text!r} is ambiguous ({number}% or {number * 100:.0f}%); write a percentage up to 100%")
    value = number / 100 if match[2] or number > 1 else number
    if not 0 < value <= 1:
        raise ValueError(f"{text!r} is out of range; give more than 0% and at most 100%")
    return float(value)


def margin(text: str) -> float:
    match = re.fullmatch(rf"({NUMBER})\s*%", text.strip())
    if not match or Decimal(match[1]) > 50:
        raise ValueError(f"{text!r} must be a percentage from 0% to 50%, with its % sign, such as 3%")
    return float(Decimal(match[1]) / 100)


def duration(text: str) -> float:
    typed = text.strip().lower()
    if re.fullmatch(NUMBER, typed):
        return float(typed)
    part = rf"({NUMBER})\s*([a-z]+)\s*"
    parts = re.findall(part, typed) if re.fullmatch(rf"(?:{part}){{1,5}}", typed) else []
    if not parts or any(unit not in TIME_UNITS for _, unit in parts):
        raise ValueError(f"{text!r} is not a duration; write it like 500ms, 2s, 1m30s or a number of seconds")
    return sum(float(number) * TIME_UNITS[unit] for number, unit in parts)


def flag(text: str) -> bool:
    if text.strip().lower() not in YES + NO:
        raise ValueError(f"{text!r} must be true or false")
    return text.strip().lower() in YES


def integer(text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,9}", text.strip()):
        raise ValueError(f"{text!r} must be a whole number, such as 10")
    return int(text)


def listen_address(text: str) -> tuple[str, int] | None:
    if text.strip().lower() in NO:
        return None
    match = re.fullmatch(
        r"(?:(?:\[([0-9A-Fa-f:.]+)\]|((?:[A-Za-z0-9_-]{1,63}(?:\.[A-Za-z0-9_-]{1,63})*)?)):)?([0-9]{1,5})", text.strip()
    )
    if not match or int(match[3]) > 65535 or not _is_host(match[1], match[2]):
        raise ValueError(f"{text!r} must be HOST:PORT with a port up to 65535, such as 127.0.0.1:10486, or off")
    return match[1] or match[2] or LOOPBACK, int(match[3])


def _is_host(bracketed: str | None, name: str | None) -> bool:
    try:
        return bool(ip_address(bracketed)) if bracketed else len(name or "") <= MAX_HOST_LENGTH
    except ValueError:
        return False


def gate_address(text: str) -> tuple[str, int] | None:
    """People paste the URL that they will give to their clients."""
    try:
        return listen_address(text.strip().removeprefix("http://").removesuffix("/"))
    except ValueError:
        raise ValueError(f"{text!r} must be HOST:PORT with a port up to 65535, such as 127.0.0.1:11435") from None


def host_name(text: str) -> str:
    """Returns the name in lower case. People paste their clients' URL, so a scheme and a port are dropped."""
    match = re.fullmatch(
        r"(?:https?://)?([a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*)\.?(?::[0-9]+)?/?", text.strip().lower()
    )
    if not match:
        raise ValueError(f"{text!r} must be one exact host name, such as gpubox.lan, with no pattern")
    return match[1]


def url_address(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or {"https": 443}.get(parts.scheme, 80)


def url(text: str) -> str:
    # The message leaves the value out: a URL may hold a secret.
    wrong = ValueError("must be an http:// or https:// URL, such as http://127.0.0.1:11434")
    typed = text.strip()
    try:
        parts = urlsplit(typed)
        valid = (
            parts.scheme in ("http", "https") and parts.hostname and parts.hostname.encode("idna") and parts.port != 0
        )
    except ValueError:
        raise wrong from None
    if not valid or not typed.isprintable() or " " in typed:
        raise wrong
    return typed
