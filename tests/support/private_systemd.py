"""A real systemd, as PID 1 of namespaces made for it. The machine's own init and units are not touched."""

import ctypes
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.waiting import eventually, program, require

NAMESPACES = ["--cgroup", "--pid", "--mount", "--net", "--uts", "--ipc"]
ETC = {
    "passwd": "root:x:0:0::/:/bin/sh\nmember:x:2001:2001::/:/bin/sh\nstranger:x:2002:2002::/:/bin/sh\n",
    "group": "root:x:0:\nmember:x:2001:\nstranger:x:2002:\n",
    "sysusers.d/member.conf": "m member vrammon\n",
    "os-release": "ID=test\n",
    "machine-id": "1" * 32 + "\n",
    **{
        f"systemd/system/{name}.target": "[Unit]\nDefaultDependencies=no\n"
        for name in ("basic", "sysinit", "shutdown", "multi-user")
    },
    # There is no journal in here, and nobody wants to wait 30 s for the watchdog.
    "systemd/system/vrammon.service.d/test.conf": (
        "[Service]\nStandardError=append:/out/log\nWatchdogSec=5s\nLimitCORE=0\n"
    ),
}


class Systemd:
    def __init__(self, folder, pid):
        self.folder, self.pid = folder, pid

    def run(self, *argv, user=None):
        login = ["setpriv", "--reuid", user, "--regid", user, "--init-groups"] if user else []
        return subprocess.run(
            ["nsenter", f"--target={self.pid}", *NAMESPACES, *login, *argv],
            env={"PATH": "/usr/local/bin:/usr/bin:/usr/sbin", "HOME": "/tmp", "LANG": "C.UTF-8"},
            capture_output=True,
            text=True,
            timeout=60,
        )

    def out(self, *argv, **options):
        done = self.run(*argv, **options)
        assert done.returncode == 0, done.stdout + done.stderr + self.log
        return done.stdout.strip()

    def show(self, name):
        return self.out("systemctl", "show", "vrammon", "--value", "--property", name)

    def put(self, path, text):
        _put(self.folder / "etc" / path, text)

    @property
    def log(self):
        return (self.folder / "out/log").read_text()

    def in_its_network(self, function):
        """Sockets that the function opens are on that machine's loopback."""

        def enter_and_call():
            with open(f"/proc/{self.pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_call).result()


def _put(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


@contextmanager
def _child_cgroup(name):
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    hierarchy = next((mount[1] for mount in mounts if mount[2] == "cgroup2"), None)
    require(hierarchy and os.access(hierarchy, os.W_OK), "a writable cgroup2 hierarchy")
    own = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
    cgroup = Path(hierarchy + own) / name
    cgroup.mkdir()

    def removed():
        with suppress(OSError):
            for each, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(each)
        return not cgroup.exists()

    try:
        yield cgroup
    finally:
        eventually(removed)


@contextmanager
def booted(folder, stage):
    """`folder/root` is the simulated machine whose /sys it gets, and `stage` is where vrammon was installed."""
    (folder / "stage").symlink_to(stage)
    shutil.copytree(stage / "etc", folder / "etc")
    for path, text in ETC.items():
        _put(folder / "etc" / path, text)
    _put(folder / "out/log", "")
    unshare = [program("unshare"), *NAMESPACES, "--fork", "--kill-child", "--propagation", "private"]
    with _child_cgroup(folder.name) as cgroup:
        launcher = subprocess.Popen(
            [*unshare, "sh", Path(__file__).with_name("boot_systemd.sh"), folder],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: (cgroup / "cgroup.procs").write_text("0"),
        )

        def first_process():
            assert launcher.poll() is None, "systemd did not start"
            pids = "".join(file.read_text() for file in cgroup.glob("init.scope/cgroup.procs")).split()
            return next((pid for pid in pids if Path(f"/proc/{pid}/comm").read_text() == "systemd\n"), None)

        try:
            systemd = Systemd(folder, eventually(first_process))
            eventually(lambda: systemd.run("systemctl", "is-system-running").returncode == 0)
            yield systemd
        finally:
            launcher.send_signal(signal.SIGKILL)
            launcher.wait()
