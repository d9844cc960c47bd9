"""Both real servers behind gates, and requests that return the server's and vrammon's accounts of a load."""

from dataclasses import dataclass

from tests.softgpu.loads import Load
from tests.support.product import quick
from tests.support.waiting import eventually
from vrammon.values.text import MIB


@dataclass(frozen=True)
class Landing:
    truth: str  # How the load ended, by its server's own log.
    told: str  # How it ended, by the `loaded` event.
    evicted: list
    took_mib: int | None
    load: Load

    @property
    def summary(self):
        return self.truth, self.told, self.evicted


def whole(*evicted):
    """Returns the summary of a load that was whole, was seen to be, and cost these models their place."""
    return "whole", "whole", list(evicted)


class Home:
    def __init__(self, machine, *llama_options, llama=None, ollama=None, **settings):
        """`llama` and `ollama` are the servers' variables."""
        self.machine = machine
        self._settings = quick(eviction={"settle": "15s"} | settings.pop("eviction", {}), **settings)
        machine.start_llama(*llama_options, **llama or {})
        machine.start_ollama(**ollama or {})
        self.restart_daemon()

    def restart_daemon(self):
        self.daemon = self.machine.start_daemon(self._settings)

    def load(self, server, model, **options):
        """Sends a request that causes a load, and waits until vrammon has checked that load."""
        earlier = len(self.daemon.logged("loaded"))
        earlier_lines = len(self.daemon.text.splitlines())
        answer = self.machine.servers[server].generate(model, **options)
        assert answer.status == 200, answer

        def events():
            told = self.daemon.logged("loaded")[earlier:]
            return told if told and told[-1]["outcome"] != "failed" else None

        told = eventually(events)
        print(*self.daemon.text.splitlines()[earlier_lines:], sep="\n")  # pytest shows this if the test fails.
        evicted = [name.removesuffix(":latest") for event in told for name in event.get("evicted", ())]
        took = told[-1].get("took_bytes")
        return Landing(answer.load.outcome, told[-1]["outcome"], evicted, took and took // MIB, answer.load)

    def unload(self, server, model):
        """Unloads a model behind vrammon's back, and waits until vrammon has seen that."""
        self.machine.servers[server].unload(model)
        self.wait_until_gone(server, model)

    def wait_until_gone(self, server, model):
        name = {"ollama": f"{model}:latest", "llama": model}[server]
        eventually(lambda: name not in self.models())

    def models(self):
        """Returns the names of the models that vrammon has on any GPU."""
        return {model["name"] for gpu in self.daemon.status()["gpus"] for model in gpu["models"]}
