import asyncio
import signal
import tempfile
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from vrammon.cli.common import NO, fail

if TYPE_CHECKING:
    from vrammon.cli.screen import Screen
    from vrammon.service.daemon import Daemon

SCENE_S = 1.0  # beyond the time that its caption takes to read
READING_S_PER_WORD = 0.1


@click.command("demo")
@click.option("--keep", is_flag=True, help="Repeat the story, and keep serving the page, until interrupted.")
@click.option("--config", hidden=True, expose_value=False)  # every command takes these two; the demo ignores them
@click.option("--root", hidden=True, expose_value=False)
def command(keep: bool) -> None:
    """Run the real daemon on a simulated Strix Halo."""
    from vrammon.simulation.story import Stalled

    try:
        with tempfile.TemporaryDirectory(prefix="vrammon-") as folder, suppress(asyncio.CancelledError):
            asyncio.run(_play(Path(folder), keep))
    except Stalled as error:
        fail(NO, f"The demo cannot continue: {error}.")


async def _play(folder: Path, keep: bool) -> None:
    from vrammon.cli.screen import Screen
    from vrammon.machine.files import Files
    from vrammon.service.daemon import Daemon
    from vrammon.settings import Settings
    from vrammon.simulation.story import Story

    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    screen = Screen()
    story = Story(folder)
    places = {"state_dir": folder, "control_socket": folder / "control.sock"}
    async with story.llama, story.voice:
        settings = Settings.from_dict(story.settings() | places)
        async with Daemon(Files(folder), settings, lambda: settings, simulated=True) as daemon:
            screen.paragraph("This machine is simulated. The daemon and its decisions are real.", 0)
            screen.line(f"Watch it at {daemon.listener.port.url}/")
            while True:
                async with aclosing(story.scenes(daemon.watcher)) as scenes:
                    await _tell(screen, daemon, scenes)
                screen.line()
                if not keep:
                    break
                screen.paragraph(f"Once more, at {daemon.listener.port.url}/; press Ctrl-C to stop.", 0)
    screen.line("That was the demo. To repeat it and keep its page open:")
    screen.line(("  vrammon demo --keep", "bold"), "   or   ", ("make demo ARGS=--keep", "bold"))


async def _tell(screen: "Screen", daemon: "Daemon", captions: AsyncIterator[str]) -> None:
    from vrammon.cli.event_view import show_event
    from vrammon.cli.status_view import show_gpu
    from vrammon.values.demands import Refresh

    shown = daemon.watcher.store.receipts
    async for caption in captions:
        await daemon.watcher.ask(Refresh())
        daemon.caption = caption
        screen.line()
        screen.paragraph(caption, 0, "bold cyan")
        for gpu in daemon.status().gpus:
            show_gpu(screen, gpu, simulated=True)
        for receipt in (each for each in daemon.watcher.store.receipts if each not in shown):
            shown.append(receipt)
            screen.line(("The receipt, as `vrammon history` shows it:", "cyan"))
            show_event(screen, receipt)
        await asyncio.sleep(SCENE_S + READING_S_PER_WORD * len(caption.split()))
