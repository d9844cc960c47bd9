"""A private systemd with real D-Bus, polkit and Podman, on which a real llama-server shares the software GPU.

Podman keeps its images and containers in the private root, which is a tmpfs, and sees only the test's own cgroups.
Its containers use that root's network, so it changes no firewall.
"""

import json
import os
import re
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.softgpu import build
from tests.softgpu.machine import Machine
from tests.support.private_systemd import booted
from tests.support.product import http
from tests.support.waiting import eventually, program

CARD_MIB = 4096  # This has room for one model at a time.
MODEL = "quick-2g"
LLAMA_PORT = 8080  # Nothing else is in the private network.
CONFIG = "vrammon/vrammon.yaml"
RULE = "/etc/polkit-1/rules.d/50-vrammon-services.rules"

ETC = {
    "sysusers.d/test.conf": "u messagebus -\nu polkitd -\nm member vrammon\n",
    "systemd/system/dbus.socket": "[Socket]\nListenStream=/run/dbus/system_bus_socket\n",
    "systemd/system/dbus.service": (
        "[Unit]\nRequires=dbus.socket\n[Service]\nType=notify\n"
        "ExecStart=/usr/bin/dbus-daemon --system --address=systemd: --nofork --nopidfile --systemd-activation\n"
    ),
    "systemd/system/polkit.service": (
        "[Service]\nType=dbus\nBusName=org.freedesktop.PolicyKit1\nExecStart=/usr/lib/polkit-1/polkitd --no-debug\n"
        "StandardError=append:/out/log\n"
    ),
    "systemd/system/bystander.service": "[Service]\nExecStart=/bin/sleep infinity\n",
    "containers/policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
    "containers/storage.conf": (
        '[storage]\ndriver = "vfs"\ngraphroot = "/var/lib/containers"\nrunroot = "/run/containers"\n'
    ),
    "containers/containers.conf": (
        '[containers]\nnetns = "host"\nlog_driver = "k8s-file"\ndefault_sysctls = []\n'
        'default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]\npids_limit = 0\n'
        '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n'
    ),
}


class ServiceHost:
    def __init__(self, systemd, machine):
        self.systemd = systemd
        self.machine = machine
        self.llama_log = machine.folder / "out/llama.log"

    def add_unit(self, name, argv, settings=""):
        self.systemd.put(f"systemd/system/{name}.service", f"[Service]\nExecStart={shlex.join(argv)}\n{settings}")
        self.systemd.out("systemctl", "daemon-reload")

    def add_container(self, name, argv, *options):
        """Creates a container whose image is empty, and that sees the programs and the GPU through mounts."""
        self.systemd.out("tar", "-cf", "/tmp/image.tar", "-C", "/", "bin", "lib", "lib64")
        self.systemd.out("podman", "import", "/tmp/image.tar", "empty")
        volumes = [f"--volume={path}:{path}:ro" for path in ("/usr", *readable_folders())]
        volumes += [f"--volume={path}:{path}" for path in ("/out", self.machine.pool.folder)]
        self.systemd.out("podman", "create", "--name", name, "--pull=never", *volumes, *options, "empty", *argv)

    def llama_argv(self):
        """Returns the command of a llama-server that has one model, and that appends to `llama_log`."""
        variables = [f"LD_PRELOAD={build.plugin()}", f"SOFTGPU={self.machine.pool.folder}"]
        server = [program("llama-server"), "-m", str(self.machine.models / f"{MODEL}.gguf"), "--port", str(LLAMA_PORT)]
        server += ["--ctx-size", "4096", "--offline", "--threads", "1", "--cache-ram", "0", "--log-verbosity", "4"]
        self.systemd.put("llama.sh", f"exec env {shlex.join([*variables, *server])} >>/out/llama.log 2>&1\n")
        self.systemd.out("cp", "/etc/llama.sh", "/out/llama.sh")
        return ["/bin/sh", "/out/llama.sh"]

    def llama_layers(self):
        """Returns the layers on the GPU, and all the layers, for each start of llama-server."""
        found = re.findall(r"offloaded (\d+)/(\d+) layers", self.llama_log.read_text(errors="replace"))
        return [(int(on_gpu), int(every)) for on_gpu, every in found]

    def configure(self, settings):
        self.systemd.put(CONFIG, yaml.safe_dump(settings))

    def setup(self, *arguments):
        return self.systemd.out("vrammon", "setup", "--yes", *arguments)

    def server(self, name):
        return next(each for each in self.systemd.status()["servers"] if each["name"] == name)

    def wait_until_listed(self, name):
        eventually(lambda: self.server(name)["up"])

    def findings(self, user=None):
        return json.loads(self.systemd.run("vrammon", "doctor", "--json", user=user).stdout)["findings"]

    def watching_runs_no_command(self):
        """Whether a list of every server can leave the daemon's count of its children's page faults as it is."""

        def faults():
            return self.systemd.out("cat", f"/proc/{self.systemd.show('MainPID')}/stat").split()[10]

        before = faults()
        self.systemd.status()
        return faults() == before

    def http(self, url, body=None):
        return self.systemd.in_its_network(lambda: http(url, body))

    def as_daemon(self, *argv):
        return self.systemd.run(*argv, user="vrammon")


def readable_folders():
    return [Path(program("llama-server")).resolve().parents[1], build.plugin().parent, build.models()]


@contextmanager
def service_host(folder, stage):
    """Boots it, with vrammon as `make install` leaves it."""
    for name in ("systemctl", "dbus-daemon", "pkcheck", "podman", "runc"):
        program(name)
    with (
        Machine(folder, CARD_MIB, visible=False) as machine,
        booted(folder, readable_folders(), [machine.pool.folder]) as systemd,
    ):
        shutil.copytree(stage / "usr/local", folder / "local", symlinks=True, copy_function=os.link, dirs_exist_ok=True)
        for path, text in ETC.items():
            systemd.put(path, text)
        systemd.out("systemd-sysusers", "vrammon.conf", "test.conf")
        systemd.out("install", "-d", "-o", "polkitd", "-m", "700", "/etc/polkit-1/rules.d")
        systemd.out("systemctl", "daemon-reload")
        systemd.out("systemctl", "start", "dbus.socket", "dbus", "bystander")
        # systemd joins the bus a moment later, and only then can other users reach it.
        eventually(lambda: systemd.run("busctl", "status", "org.freedesktop.systemd1").returncode == 0)
        systemd.out("systemctl", "start", "polkit")
        yield ServiceHost(systemd, machine)
