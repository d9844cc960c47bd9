"""What a kubelet and a container runtime do, as far as the daemon can tell."""

import itertools
import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

from tests.support.private_systemd import in_the_network_of
from tests.support.product import Daemon, http
from tests.support.waiting import eventually, program

_versions = itertools.count()


def project(folder, data):
    """As a ConfigMap's volume is updated: each file is a link through `..data`, and only that is replaced."""
    version, current = folder / f"..{next(_versions)}", folder / "..data"
    version.mkdir(parents=True)
    for name, text in data.items():
        (version / name).write_text(text)
    last = current.resolve() if current.exists() else None
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").replace(current)
    for name in data:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    if last:
        shutil.rmtree(last)


class Pod:
    def __init__(self, daemon, pid, container, login, variables):
        self.daemon, self._pid, self._container, self._login, self._variables = daemon, pid, container, login, variables

    def get(self, path, port):
        number = next(each["containerPort"] for each in self._container["ports"] if each["name"] == port)
        return in_the_network_of(self._pid, lambda: http(f"http://127.0.0.1:{number}{path}"))

    def exec(self, *argv):
        argv = ["nsenter", f"--target={self._pid}", "--all", *self._login, *argv]
        return subprocess.run(argv, env=self._variables, capture_output=True, text=True, timeout=60)

    def status(self):
        done = self.exec("vrammon", "status", "--root=/host", "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def terminate(self):
        os.kill(self._pid, signal.SIGTERM)
        return self.daemon.process.wait(30)


@contextmanager
def running(spec, image, node, folder, mounts=()):
    """A pod's one container, under bubblewrap. Its /usr is this machine's, and its hostPaths lie under `node`."""
    (container,), volumes = spec["containers"], {each["name"]: each for each in spec["volumes"]}
    security = spec["securityContext"] | container["securityContext"]
    argv = [program("bwrap"), "--die-with-parent", "--unshare-net", "--unshare-ipc", "--unshare-cgroup"]
    argv += ["--unshare-pid", "--as-pid-1", "--json-status-fd", "1", "--proc", "/proc", "--dev", "/dev"]
    argv += ["--ro-bind", "/usr", "/usr", "--ro-bind", image.local, "/usr/local"]
    argv += [word for name in ("bin", "lib", "lib64") for word in ("--symlink", f"usr/{name}", f"/{name}")]
    for mount in container["volumeMounts"]:
        volume, source = volumes[mount["name"]], folder / mount["name"]
        if "hostPath" in volume:
            source = f"{node}{volume['hostPath']['path']}"
        elif "emptyDir" in volume:
            source.mkdir()
            source.chmod(0o777)
        argv += ["--dir", mount["mountPath"]]  # which also makes its parents readable
        argv += ["--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"]]
    argv += [*mounts, *["--remount-ro", "/"] * security["readOnlyRootFilesystem"]]

    kept = "".join(f",+{name.lower()}" for name in security["capabilities"].get("add", ()))
    login = ["setpriv", f"--reuid={security['runAsUser']}", f"--regid={security['runAsGroup']}", "--clear-groups"]
    login += [f"--bounding-set=-all{kept}", "--inh-caps=-all", "--no-new-privs"]
    variables = {"PATH": "/usr/local/bin:/usr/bin", "HOME": "/", **image.variables}
    variables |= {each["name"]: each["value"] for each in container.get("env", ())}
    told = folder / "bwrap.json"
    argv = ["sh", "-c", 'exec "$@" >"$0"', told, *argv, *login, *image.entrypoint, *container["args"]]
    daemon = Daemon(argv, folder / "pod.log", variables)
    try:
        daemon.wait_for("listening")
        pid = json.loads(eventually(told.read_text).splitlines()[0])["child-pid"]
        yield Pod(daemon, pid, container, login, variables)
    finally:
        # A change of user has cancelled --die-with-parent.
        for line in told.read_text().splitlines()[:1] * (daemon.process.poll() is None):
            os.kill(json.loads(line)["child-pid"], signal.SIGKILL)
        daemon.stop()
