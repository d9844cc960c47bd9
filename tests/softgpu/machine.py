"""A machine with one or two software GPUs, on which the real servers, games and the daemon run."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tests.softgpu import build, ram
from tests.softgpu.pool import Game, Pool
from tests.softgpu.servers import Llama, Ollama
from tests.softgpu.sysfs import Sysfs
from tests.support.product import Product
from tests.support.real_servers import MOST_RAM
from tests.support.waiting import eventually, free_port
from vrammon.values.text import GIB, MIB

# Seconds by which the counters may lag behind the pool. A load takes much longer.
PUBLISH_S = 0.02
# Seconds between checks of the runners' RAM, in which they can fill a few hundred MiB.
CHECK_RAM_S = 0.2
# The host RAM that each card may borrow. Only the game in programs.py does.
GTT_BYTES = 32 * GIB


class Machine:
    """Everything that is started on it stops when its `with` block ends. The logs are in `folder`.

    visible      Whether vrammon can see the processes and their fdinfo. With "kfd", it sees their sizes in KFD.
    context_mib  What a runtime takes on a card beside its buffers.
    step_ms      How long a token takes, at least.
    computes     Whether the arithmetic is really done. The buffers are then real RAM.
    models       A folder of GGUF files to serve in place of those in models.py.
    """

    def __init__(self, folder, *card_mib, visible=True, context_mib=0, step_ms=0, computes=False, models=None):
        self.folder = folder
        self.models = models or build.models()
        environment = {
            "LD_PRELOAD": str(build.plugin()),
            "SOFTGPU": str(folder / "pool"),
            "SOFTGPU_CONTEXT_MIB": str(context_mib),
            "SOFTGPU_STEP_MS": str(step_ms),
        }
        if computes:
            environment["SOFTGPU_COMPUTES"] = "1"
        self.pool = Pool.create(folder / "pool", [size * MIB for size in card_mib])
        self.gtt = Pool.create(folder / "pool/gtt", [GTT_BYTES] * len(card_mib))
        self.sysfs = Sysfs(folder / "root", self.pool, self.gtt, visible)
        self.gpus = self.sysfs.gpus
        self.ollama = Ollama(folder, self.models, environment)
        self.llama = Llama(folder, self.models, environment)
        self.servers = {"ollama": self.ollama, "llama": self.llama}
        self.product = Product(folder, folder / "root")
        self.product.configure(self._own_settings(servers=[]))
        self.daemon = None
        self.most_ram = MOST_RAM
        self.killed_for_ram = []
        self._is_over = threading.Event()
        self._cleanup = ExitStack()

    def __enter__(self):
        threads = self._cleanup.enter_context(ThreadPoolExecutor())
        for job, period_s in ((self.sysfs.update, PUBLISH_S), (self._check_ram, CHECK_RAM_S)):
            # Asking for the result raises any error that ended the thread.
            self._cleanup.callback(threads.submit(self._repeat, job, period_s).result)
        self._cleanup.callback(self._is_over.set)
        for server in self.servers.values():
            self._cleanup.callback(server.stop)
        self._cleanup.enter_context(self.product)
        return self

    def __exit__(self, *_):
        self._cleanup.close()
        assert not self.killed_for_ram, f"the runners took more than {self.most_ram // MIB} MiB of real RAM"

    def start_ollama(self, **variables):
        self.ollama.start(**variables)
        self.sysfs.show_server(self.ollama.process.pid)
        return self.ollama

    def start_llama(self, *options, **variables):
        self.llama.start(*options, **variables)
        self.sysfs.show_server(self.llama.process.pid)
        return self.llama

    def start_game(self, *mib):
        """Starts a program that holds this much on each card, and that vrammon cannot unload."""
        game = Game(self.pool, on_change=self.sysfs.update)
        self._cleanup.callback(game.stop)
        game.hold(*mib)
        return game

    def start_daemon(self, settings=None, *, more_servers=(), gated=True):
        """Starts vrammon, or restarts it with the same state and gates, and waits until it has listed the servers.

        The configuration has the `entry` of each server that has been started, and `settings` replace any of its keys.
        """
        self.stop_daemon()
        started = [server for server in self.servers.values() if server.process]
        entries = [self._entry(server, gated) for server in started]
        defaults = self._own_settings([*entries, *more_servers])
        self.daemon = self.product.start(defaults | (settings or {}))
        eventually(lambda: all(each["up"] is not None for each in self.daemon.status()["servers"]))
        gates = {each["url"]: each["gate"] for each in self.daemon.status()["servers"]}
        for server in started:
            server.gate = gates.get(server.url)
        return self.daemon

    def stop_daemon(self):
        """Stops vrammon. Requests then go straight to the servers."""
        if self.daemon:
            self.daemon.stop()
        self.daemon = None
        for server in self.servers.values():
            server.gate = None

    def loads(self):
        return [load for server in self.servers.values() for load in server.loads()]

    def used_mib(self):
        return [size // MIB for size in self.pool.used()]

    def _own_settings(self, servers):
        """Returns the settings that keep vrammon away from the user's own servers, state and daemon."""
        return {
            "servers": servers,
            "state_dir": str(self.folder / "state"),
            "control_socket": str(self.folder / "control"),
        }

    @staticmethod
    def _entry(server, gated):
        if not gated:
            return {key: value for key, value in server.entry.items() if key != "gate"}
        server.entry.setdefault("gate", f"127.0.0.1:{free_port()}")
        return server.entry

    def _repeat(self, job, period_s):
        while not self._is_over.wait(period_s):
            job()

    def _check_ram(self):
        runners = [pid for server in self.servers.values() if server.is_running for pid in server.runners()]
        if pid := ram.kill_above(self.most_ram, runners):
            self.killed_for_ram.append(pid)
