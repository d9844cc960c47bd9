"""The whole configuration."""

from collections.abc import Mapping
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal, get_args

from msgspec import Struct, field

from vrammon.settings import entries, thresholds, units
from vrammon.settings.entries import HookSettings, ModelRule
from vrammon.settings.section import ConfigError, Section, duration_between, keys_of, one_of
from vrammon.settings.thresholds import Thresholds, read_thresholds
from vrammon.values.addresses import address_text, overlap
from vrammon.values.models import ServerSettings
from vrammon.values.pci import pci_address
from vrammon.values.text import printable

__all__ = ["ConfigError", "Settings"]

KEYS = (
    *("listen", "expose_details", "interval", "pressure", "host_reserve", "state_dir", "control_socket"),
    *("stop_timeout", "thresholds", "eviction", "servers", "models", "hooks", "gpus"),
)
GPU_KEYS = ("ignore", "unified", "pool", "thresholds")
POOLS: tuple[Literal["vram", "gtt"], ...] = ("vram", "gtt")
MAX_SERVERS, MAX_MODEL_RULES, MAX_HOOKS = 32, 1000, 64


When = Literal["contended", "always", "running_out"]


class Eviction(Struct, frozen=True, kw_only=True, rename=lambda name: name.removesuffix("_s")):
    dry_run: Annotated[bool, units.flag] = False
    when: Annotated[When, one_of(*get_args(When))] = "contended"
    min_idle_s: Annotated[float, duration_between("0s", "7d")] = 10.0
    settle_s: Annotated[float, duration_between("100ms", "10m")] = 15.0
    restore_after_s: Annotated[float, duration_between("0s", "365d")] = 300.0
    turn_s: Annotated[float, duration_between("0s", "1d")] = 30.0
    max_wait_s: Annotated[float, duration_between("100ms", "1d")] = 240.0
    priority_idle_s: Annotated[float, duration_between("0s", "1d")] = 60.0
    heal_spills: Annotated[bool, units.flag] = True


EVICTION_KEYS = keys_of(Eviction)


class GpuSettings(Struct, frozen=True, kw_only=True):
    ignore: bool = False
    unified: bool | None = None
    pool: Literal["vram", "gtt"] | None = None
    thresholds: Thresholds | None = None


NO_OVERRIDES = GpuSettings()


class Settings(Struct, frozen=True, kw_only=True):
    """`Settings()` holds the defaults; `load` and `from_dict` take the documented keys. The fields are private."""

    listen: tuple[str, int] | None = (units.LOOPBACK, 10486)
    expose_details: bool = False
    interval_s: float = 1.0
    pressure: Literal["auto", "combined"] = "auto"
    host_reserve: int = 0
    state_dir: Path | None = None
    control_socket: Path | None = None
    stop_timeout_s: float = 120.0  # The units and the DaemonSet allow a little more than this.
    thresholds: Thresholds = Thresholds()
    eviction: Eviction = Eviction()
    sets_min_idle: bool = False  # Without the key, a gate lingers by what a swap would cost.
    servers: tuple[ServerSettings, ...] = ()
    models: tuple[ModelRule, ...] = ()
    hooks: tuple[HookSettings, ...] = ()
    gpus: dict[str, GpuSettings] = field(default_factory=dict)

    @staticmethod
    def load(path: str | PathLike[str]) -> "Settings":
        """Read a YAML file. Raises ValueError with the file, the key and what would be right."""
        from vrammon.settings.document import MAX_BYTES, read_document

        try:
            with open(path, "rb") as file:
                return _read(Section(read_document(file.read(MAX_BYTES + 1)), "", KEYS, Path(path).absolute().parent))
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None
        except ValueError as error:
            raise ConfigError(printable(f"{path}: {error}")) from None

    @staticmethod
    def from_dict(values: Mapping[str, object]) -> "Settings":
        """Take what the YAML file would hold. Raises ValueError with the key and what would be right."""
        return _read(Section(values, "", KEYS, Path.cwd()))


def overrides_for(settings: Settings, gpu: str) -> GpuSettings:
    return settings.gpus.get(gpu, NO_OVERRIDES)


def thresholds_for(settings: Settings, gpu: str) -> Thresholds:
    return overrides_for(settings, gpu).thresholds or settings.thresholds


def _read(top: Section) -> Settings:
    default = Settings()
    shared_thresholds = top.section("thresholds", thresholds.KEYS)
    listen = top.get("listen", units.listen_address, default.listen)
    eviction = top.section("eviction", EVICTION_KEYS)
    return Settings(
        listen=listen,
        expose_details=top.get("expose_details", units.flag, default.expose_details),
        interval_s=top.get("interval", duration_between("10ms", "5m"), default.interval_s),
        pressure=top.get("pressure", one_of("auto", "combined"), default.pressure),
        host_reserve=top.get("host_reserve", units.size, default.host_reserve),
        state_dir=top.file("state_dir"),
        control_socket=top.file("control_socket"),
        stop_timeout_s=top.get("stop_timeout", duration_between("0s", "1h"), default.stop_timeout_s),
        thresholds=read_thresholds(shared_thresholds),
        eviction=eviction.convert(Eviction),
        sets_min_idle=eviction.has("min_idle"),
        servers=_read_servers(top, listen),
        models=tuple(map(entries.read_model, top.sections("models", entries.MODEL_KEYS, MAX_MODEL_RULES))),
        hooks=tuple(map(entries.read_hook, top.sections("hooks", entries.HOOK_KEYS, MAX_HOOKS))),
        gpus=_read_gpus(top.section("gpus", None), shared_thresholds),
    )


def _read_servers(top: Section, listen: tuple[str, int] | None) -> tuple[ServerSettings, ...]:
    sections = top.sections("servers", entries.ALL_SERVER_KEYS, MAX_SERVERS)
    servers = tuple(map(entries.read_server, sections))
    taken = {units.url_address(server.url): f"the url of {server.name}" for server in servers if server.url}
    taken |= {listen: "the address of `listen`"} if listen else {}
    for place, (entry, server) in enumerate(zip(sections, servers, strict=True)):
        if any(server.name == other.name for other in servers[:place]):
            raise entry.error("name", f"two servers are called {server.name!r}; give each its own `name`")
        if server.url and any(server.url == other.url for other in servers[:place]):
            raise entry.error("url", "another server has the same URL; list each server once")
        if twin := next((other for other in servers[:place] if _is_same_service(server, other)), None):
            runs_in = server.unit or server.container
            raise entry.error(None, f"{twin.name} runs in {runs_in} too, so a stop would end both; list it once")
        for gate, (address, owner) in product(server.gates, taken.items()):
            if overlap(gate, address):
                raise entry.error("gate", f"{address_text(gate)} is {owner}; give it a port of its own")
        taken |= dict.fromkeys(server.gates, f"the gate of {server.name}")
    return servers


def _is_same_service(one: ServerSettings, other: ServerSettings) -> bool:
    return one.kind == other.kind == "service" and (one.unit, one.container) == (other.unit, other.container)


def _read_gpus(section: Section, shared_thresholds: Section) -> dict[str, GpuSettings]:
    gpus: dict[str, GpuSettings] = {}
    for key in section.values:
        gpu, entry = section.parsed(key, key, pci_address), section.section(key, GPU_KEYS)
        if gpu in gpus:
            raise section.error(key, f"{gpu} is given twice; keep one")
        own_thresholds = entry.section("thresholds", thresholds.KEYS)
        gpus[gpu] = GpuSettings(
            ignore=entry.get("ignore", units.flag, False),
            unified=entry.get("unified", units.flag, None),
            pool=entry.get("pool", one_of(*POOLS), None),
            thresholds=read_thresholds(shared_thresholds, own_thresholds) if own_thresholds.values else None,
        )
    return gpus
