"""Drives the installed command."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import PATIENCE_S, eventually

REPOSITORY = Path(__file__).resolve().parents[2]
VRAMMON = str(Path(sys.executable).with_name("vrammon"))
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
LAST_ANSWERS_S = 5

# Without the waits that make the defaults calm.
QUICK = {
    "interval": "100ms",
    "thresholds": {"warning": {"for": 0}, "critical": {"for": 0}},
    "eviction": {"min_idle": 0, "settle": "3s"},
}


def quick(**more):
    return QUICK | {
        key: QUICK.get(key, {}) | value if isinstance(value, dict) else value for key, value in more.items()
    }


def http(url, body=None, headers=None, method=None):
    data = None if body is None else json.dumps(body).encode()
    try:
        with OPENER.open(urllib.request.Request(url, data, headers or {}, method=method), timeout=PATIENCE_S) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError:
        return None, ""


class Daemon:
    def __init__(self, argv, log, environment, stderr=None):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(argv, stderr=stderr or file, env=environment, stdin=subprocess.DEVNULL)

    @property
    def text(self):
        return self._log.read_text()

    def forget_log(self):
        """For a test that has provoked an internal error."""
        self._log.write_text("")

    def logged(self, event=None):
        lines = [json.loads(line) for line in self.text.split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if event in (None, line["event"])]

    def wait_for(self, event, count=1):
        def arrived():
            assert self.process.poll() is None, self.text
            return self.logged(event)[count - 1 :]

        try:
            return eventually(arrived)[0]
        except AssertionError as error:
            raise AssertionError(f"no {event!r} in:\n{self.text}") from error

    @property
    def url(self):
        return self.logged("listening")[-1]["page"].rstrip("/").replace("0.0.0.0", "127.0.0.1")

    def get(self, path, **options):
        return http(self.url + path, **options)

    def status(self):
        return json.loads(self.get("/api/v1/status")[1])

    def gpu(self, gpu_id=None):
        return next((gpu for gpu in self.status()["gpus"] if gpu_id in (None, gpu["id"])), {})

    def receipts(self):
        return json.loads(self.get("/api/v1/history")[1])["receipts"]

    def samples(self):
        return [
            sample for family in text_string_to_metric_families(self.get("/metrics")[1]) for sample in family.samples
        ]

    def metric(self, name, **labels):
        matches = (each.value for each in self.samples() if each.name == name and labels.items() <= each.labels.items())
        return next(matches, None)

    def wait_for_models(self, count):
        """Until they are listed, and the baseline has been taken from a later reading."""
        eventually(lambda: len(self.gpu()["models"]) == count)
        self.wait_for_samples(2)

    def wait_for_samples(self, count):
        for _ in range(count):
            last = self.metric("vrammon_last_sample_timestamp_seconds")
            eventually(lambda last=last: self.metric("vrammon_last_sample_timestamp_seconds") != last)

    def stop(self):
        self.process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                return self.process.wait(LAST_ANSWERS_S)
            self.process.terminate()  # A second signal cuts the answers that a test has left running.
            return self.process.wait(PATIENCE_S)
        finally:
            self.process.kill()


class Product:
    def __init__(self, folder, root):
        self.folder, self.root, self.config = folder, root, folder / "vrammon.yaml"
        self._daemons = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for daemon in self._daemons:
            daemon.stop()
        for daemon in self._daemons:
            assert "internal error" not in daemon.text and "Traceback" not in daemon.text, daemon.text

    def configure(self, settings):
        self.config.write_text(settings if isinstance(settings, str) else yaml.safe_dump(settings))

    def argv(self, command, *arguments):
        root = [] if "--snapshot" in arguments else ["--root", str(self.root)]
        return [VRAMMON, command, "--config", str(self.config), *root, *map(str, arguments)]

    def run(self, command, *arguments, **variables):
        done = subprocess.run(
            self.argv(command, *arguments), capture_output=True, text=True, timeout=60, env=os.environ | variables
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def out(self, command, *arguments, **variables):
        done = self.run(command, *arguments, **variables)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def json(self, command, *arguments, **variables):
        return json.loads(self.run(command, "--json", *arguments, **variables).stdout)

    def start(self, settings=None, *arguments, listen="127.0.0.1:0", wait=True, stderr=None, prefix=(), **variables):
        if settings is not None:
            self.configure(settings)
        argv = [*prefix, *self.argv("run", *(["--listen", listen] if listen else []), *arguments)]
        daemon = Daemon(argv, self.folder / f"daemon{len(self._daemons)}.log", os.environ | variables, stderr)
        self._daemons.append(daemon)
        if wait:
            daemon.wait_for("listening")
        return daemon
