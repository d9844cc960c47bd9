"""Gathers everything that the checks look at."""

from typing import NamedTuple

from vrammon.discovery.sightings import Sighting, sightings
from vrammon.machine.facts import Facts, read_facts
from vrammon.machine.files import Files
from vrammon.machine.meminfo import read_host
from vrammon.machine.reader import Reader
from vrammon.monitor.alone import serve_once
from vrammon.policy.view import View
from vrammon.settings import Settings
from vrammon.values.demands import Refresh
from vrammon.values.hardware import Host
from vrammon.values.reports import Status


class Examination(NamedTuple):
    settings: Settings
    view: View  # from here
    status: Status  # the daemon's, if there is one
    host: Host | None
    facts: Facts
    unlisted: list[Sighting]
    hidden_processes: int  # whose fdinfo may not be read
    is_live: bool


def examine(files: Files, settings: Settings) -> Examination:
    with Reader(files, settings) as reader:
        _, view, hidden = serve_once(reader, settings, Refresh())
    unlisted = sightings(files, settings)
    return Examination(
        settings, view, view.status, read_host(files), read_facts(files), unlisted, hidden, files.is_live
    )
