"""Gets what the daemon has recorded and learnt: from the daemon or, with none, from its files."""

from pathlib import Path

from vrammon.control.client import ask_daemon
from vrammon.control.messages import AskHistory, AskModels, GiveOrder
from vrammon.history import formats
from vrammon.launch.asking import Remark, ask_if_allowed, state_folders
from vrammon.machine.files import Files
from vrammon.machine.reader import Reader
from vrammon.settings import Settings, places
from vrammon.values.demands import Forget
from vrammon.values.launches import Answer
from vrammon.values.reports import Event, KnownModel, Records, is_receipt
from vrammon.values.saved import Saved, Sizes


def history(files: Files, settings: Settings, remark: Remark) -> Records:
    """Raises OSError if a file cannot be read."""
    if done := ask_if_allowed(files, settings, AskHistory(files.root), remark):
        return Records(done.receipts, done.events, done.loads)
    events: list[Event] = []
    for folder in state_folders(files, settings):
        try:
            events += [event for name in formats.LOGS for event in formats.read_log(folder, name)]
        except PermissionError:
            if settings.state_dir or folder != places.system_state():
                raise
            remark(f"The daemon's history in {folder} is open only to the vrammon group.")
    events.sort(key=lambda event: event.time)
    return Records(
        receipts=[event for event in events if is_receipt(event)],
        events=[event for event in events if not is_receipt(event) and event.event != "loaded"],
        loads=[event for event in events if event.event == "loaded"],
    )


def models(files: Files, settings: Settings, remark: Remark) -> tuple[KnownModel, ...]:
    if done := ask_if_allowed(files, settings, AskModels(files.root), remark):
        return done.models
    from vrammon.monitor.alone import list_models

    try:
        folder, sizes = _stored_sizes(files, settings)
        saved = formats.peek_at(folder, Saved)
    except OSError as error:
        remark(f"The sizes that were learnt are left out: {error.filename}: {error.strerror}")
        sizes = Sizes()
        saved = None
    with Reader(files, settings) as reader:
        return list_models(reader, settings, Saved(stopped=saved.stopped if saved else ()), sizes)


def forget(files: Files, settings: Settings, name: str) -> Answer:
    """Raises DaemonError if a daemon runs and cannot be used, and OSError if the sizes cannot be rewritten."""
    if done := ask_daemon(settings, GiveOrder(files.root, Forget(name))):
        return done.answer
    from vrammon.monitor.alone import forget_sizes

    folder, sizes = _stored_sizes(files, settings)
    with Reader(files, settings) as reader:
        answer, kept = forget_sizes(reader, settings, sizes, name)
    if kept != sizes:
        formats.write_record(folder, kept)
    return answer


def _stored_sizes(files: Files, settings: Settings) -> tuple[Path, Sizes]:
    """Returns the first state directory that holds sizes, and those sizes."""
    folders = state_folders(files, settings)
    for folder in folders:
        if sizes := formats.peek_at(folder, Sizes):
            return folder, sizes
    return folders[0], Sizes()
