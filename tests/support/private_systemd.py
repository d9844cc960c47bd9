"""A real systemd, as PID 1 of namespaces made for it. The machine's own init, units and files are not touched."""

import ctypes
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.waiting import eventually, program, require

BOOT_SCRIPT = Path(__file__).with_name("boot_systemd.sh")
NAMESPACES = ["--cgroup", "--pid", "--net", "--uts", "--ipc"]
LIFE_S = 600  # even if the tests are killed
USERS = {"member": 2001, "stranger": 2002}
# There is no journal in here, and nobody wants to wait 30 s for the watchdog.
TEST_SETTINGS = "[Service]\nStandardError=append:/out/log\nWatchdogSec=8s\nLimitCORE=0\n"
ETC = {
    "passwd": "root:x:0:0::/:/bin/sh\n"
    + "".join(f"{name}:x:{n}:{n}::/home/{name}:/bin/sh\n" for name, n in USERS.items()),
    "group": "root:x:0:\n" + "".join(f"{name}:x:{n}:\n" for name, n in USERS.items()),
    "os-release": "ID=test\n",
    "machine-id": "1" * 32 + "\n",
    **{
        f"systemd/system/{name}.target": "[Unit]\nDefaultDependencies=no\n"
        for name in ("basic", "sysinit", "shutdown", "multi-user")
    },
    "systemd/system/vrammon.service.d/test.conf": TEST_SETTINGS,
    "systemd/user/vrammon.service.d/test.conf": TEST_SETTINGS,
    # What a login starts.
    "systemd/system/member.service": (
        "[Service]\nType=notify\nUser=member\nDelegate=yes\nRuntimeDirectory=user/member\nStateDirectory=member\n"
        "Environment=XDG_RUNTIME_DIR=/run/user/member SYSTEMD_GENERATOR_PATH=/none\n"
        "ExecStart=/usr/lib/systemd/systemd --user\n"
    ),
}


def in_the_network_of(pid, function):
    """Sockets that the function opens are on that process's loopback."""

    def enter_and_call():
        with open(f"/proc/{pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter_and_call).result()


class Systemd:
    def __init__(self, folder, pid):
        self.folder, self.pid = folder, pid

    def run(self, *argv, user=None, **variables):
        login = ["setpriv", "--reuid", user, "--regid", user, "--init-groups"] if user else []
        usual = {"PATH": "/usr/local/bin:/usr/bin:/usr/sbin", "HOME": "/tmp", "LANG": "C.UTF-8"}
        return subprocess.run(
            ["nsenter", f"--target={self.pid}", "--mount", *NAMESPACES, *login, *argv],
            env=usual | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=LIFE_S / 3,
        )

    def out(self, *argv, **options):
        done = self.run(*argv, **options)
        assert done.returncode == 0, done.stdout + done.stderr + self.log
        return done.stdout.strip()

    def show(self, name):
        return self.out("systemctl", "show", "vrammon", "--value", "--property", name)

    def status(self, user="member"):
        return json.loads(self.out("vrammon", "status", "--json", user=user))

    def exists(self, path):
        return self.run("ls", "-d", path).returncode == 0

    def put(self, path, text):
        _put(self.folder / "etc" / path, text)

    @property
    def log(self):
        return (self.folder / "out/log").read_text()

    def in_its_network(self, function):
        return in_the_network_of(self.pid, function)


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
def booted(folder, readable=(), writable=(), life_s=LIFE_S):
    """`folder/root` is the simulated machine whose /sys it gets. `folder/out` is its /out. It has no vrammon yet.

    The folders in `readable` and `writable` are seen inside at their own paths.
    """
    shared = [f"ro {path}\n" for path in readable] + [f"rw {path}\n" for path in writable]
    _put(folder / "shared", "".join(shared))
    for path, text in ETC.items():
        _put(folder / "etc" / path, text)
    _put(folder / "out/log", "")
    (folder / "out/log").chmod(0o666)
    (folder / "local").mkdir()
    unshare = ["timeout", "--signal=KILL", str(life_s), program("unshare"), *NAMESPACES, "--fork", "--kill-child"]
    with _child_cgroup(folder.name) as cgroup:
        launcher = subprocess.Popen(
            [*unshare, "unshare", "--mount", "sh", BOOT_SCRIPT, folder],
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
            with suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
            launcher.wait()
