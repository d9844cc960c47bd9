import asyncio
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import click

SCENE_S = 2.5
EVICTION_PATIENCE_S = 15.0


@click.command("demo")
@click.option("--keep", is_flag=True, help="Keep serving the page until interrupted.")
@click.option("--config", hidden=True, expose_value=False)  # every command takes these two; the demo ignores them
@click.option("--root", hidden=True, expose_value=False)
def command(keep: bool) -> None:
    """Watch the real daemon work on a simulated Strix Halo."""
    with tempfile.TemporaryDirectory(prefix="vrammon-") as folder, suppress(asyncio.CancelledError):
        asyncio.run(_play(Path(folder), keep))


async def _play(folder: Path, keep: bool) -> None:
    from vrammon.cli.event_view import show_event
    from vrammon.cli.screen import Screen
    from vrammon.cli.status_view import show_gpu
    from vrammon.machine.files import Files
    from vrammon.servers.embedded import Embedded
    from vrammon.service.daemon import Daemon
    from vrammon.settings import Settings
    from vrammon.simulation.halo import SETTINGS, SimulatedHalo
    from vrammon.values.wishes import Glance

    async def scene(caption: str) -> None:
        await daemon.watcher.ask(Glance())
        screen.line()
        screen.paragraph(caption, 0, "bold cyan")
        for gpu in daemon.status().gpus:
            show_gpu(screen, gpu, simulated=True)
        await asyncio.sleep(SCENE_S)

    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    screen, halo = Screen(), SimulatedHalo(folder)
    settings = Settings.from_dict(SETTINGS | {"state_dir": folder, "control_socket": folder / "control.sock"})
    daemon = Daemon(Files(folder), settings, lambda: settings, simulated=True)
    daemon.watcher.connections.add(Embedded(halo))
    async with daemon:
        screen.paragraph("This machine is simulated. The daemon and its decisions are real.", 0)
        screen.line(f"Watch it at {daemon.listener.port.url}/")
        async for caption in halo.story():
            await scene(caption)
        async with asyncio.timeout(EVICTION_PATIENCE_S):
            while not daemon.watcher.store.receipts:
                await asyncio.sleep(0.1)
        await scene("The idlest model that is not pinned was evicted, and the others stay.")
        screen.line()
        screen.line(("The receipt, as `vrammon history` shows it:", "bold cyan"))
        for receipt in daemon.watcher.store.receipts:
            show_event(screen, receipt)
        if keep:
            screen.line()
            screen.line(f"Still serving {daemon.listener.port.url}/; press Ctrl-C to stop.")
            await asyncio.Event().wait()
