import os
import shutil
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.machine.asking import sample
from tests.support.machines import DGPU, DGPU2, add_arc, add_discrete, gib
from tests.support.standins import Webhook
from vrammon.machine.drivers import nvidia_output
from vrammon.machine.drivers.amd import KFD_PROCESSES, Amd
from vrammon.machine.fdinfo import parse_client
from vrammon.machine.files import Files
from vrammon.machine.identity import Identities
from vrammon.machine.processes import Scanner
from vrammon.machine.reader import Reader
from vrammon.settings import Settings
from vrammon.values.hardware import Held
from vrammon.values.text import GIB

CLIENT = f"drm-driver:\tamdgpu\ndrm-pdev:\t{DGPU}\ndrm-client-id:\t7\n"


class Guarded(Files):
    """Tests may run as root, whom no permission stops."""

    def __init__(self, root, *denied):
        super().__init__(root)
        self.denied, self.reads = denied, []

    def names(self, path):
        if path in self.denied:
            raise PermissionError
        return super().names(path)

    def read(self, path):
        self.reads.append(path)
        return super().read(path)


def scanner_of(files):
    reader = Reader(files, Settings())
    reader.discover()
    return partial(Scanner(files, reader.drivers).scan, reader.cards)


def scan(files):
    return scanner_of(files)(thorough=True)


def held(found):
    return {process.pid: process.held[DGPU] for process in found.processes}


@pytest.fixture(autouse=True)
def one_card(machine):
    add_discrete(machine)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("drm-memory-vram:\t2 KiB\ndrm-memory-gtt: \t3 KiB", Held(2048, 3072)),
        ("drm-resident-vram:\t2 MiB\ndrm-resident-gtt:\t100\ndrm-memory-vram:\t2048 KiB", Held(2**21, 100)),
        ("drm-total-vram:\t9 MiB\ndrm-shared-vram:\t9 MiB\ndrm-resident-vram:\t0", Held(0, 0)),
    ],
)
def test_old_and_new_keys_in_every_unit_are_read_and_never_added(lines, expected):
    assert Amd.held_by(parse_client(CLIENT + lines)) == expected


def test_a_client_counts_once_across_descriptors_and_processes(machine):
    for pid, fd in ((10, 5), (10, 6), (11, 5)):
        machine.add_process(pid, "forked")
        machine.put(f"proc/{pid}/fdinfo/{fd}", CLIENT + "drm-resident-vram:\t1 MiB")
        machine.link(f"proc/{pid}/fd/{fd}", "/dev/dri/renderD128")
    assert held(scan(Files(machine.root))) == {10: Held(2**20)}


def share_a_client(machine, pid, name, started=100):
    machine.add_process(pid, name)
    machine.put(f"proc/{pid}/stat", f"{pid} ({name}) S 1{' 0' * 17} {started}")
    machine.put(f"proc/{pid}/fdinfo/5", CLIENT + "drm-resident-vram:\t1536 MiB")
    machine.link(f"proc/{pid}/fd/5", "/dev/dri/card0")


@pytest.mark.parametrize(
    ("sharers", "owner"),
    [
        ({1: "systemd", 800: "systemd-logind", 1900: "gnome-shell"}, 1900),
        ({1: "systemd", 1900: "Xorg", 5000: "systemd-logind"}, 1900),
        ({700: "seatd", 1900: "sway", 2000: "forked"}, 1900),
        ({700: "elogind-daemon", 1900: "kwin_wayland"}, 1900),
        ({1: "server", 30: "its worker"}, 1),
        ({1: "systemd", 800: "systemd-logind"}, 1),
    ],
)
def test_a_client_that_is_merely_kept_open_belongs_to_the_process_that_uses_it(machine, sharers, owner):
    for pid, name in sharers.items():
        share_a_client(machine, pid, name)
    scanner = scanner_of(Files(machine.root))
    assert held(scanner(thorough=True)) == held(scanner(thorough=False)) == {owner: Held(1536 * 2**20)}


def test_a_child_with_a_lower_pid_does_not_have_its_parents_memory_counted_twice(machine):
    share_a_client(machine, 32000, "trainer", started=100)
    share_a_client(machine, 400, "data loader", started=200)
    machine.put(f"{KFD_PROCESSES}/32000/vram_1001", GIB)
    assert held(scan(Files(machine.root))) == {32000: Held(1536 * 2**20)}


def test_kfd_fills_in_only_where_fdinfo_is_denied(machine):
    for pid in (10, 11, 12):
        machine.add_process(pid, "rocm", {DGPU: gib(2, 0)})
        machine.put(f"{KFD_PROCESSES}/{pid}/vram_1001", GIB)
    found = scan(Guarded(machine.root, "proc/11/fd", "proc/12/fd", "proc/12/fdinfo"))
    assert (held(found), found.denied) == ({10: Held(2 * GIB), 11: Held(2 * GIB), 12: Held(GIB)}, 1)


def open_arc(machine, pid, node):
    machine.add_process(pid, "sycl")
    lines = ["drm-resident-gtt:\t64 MiB", "drm-total-vram0:\t9 GiB", "drm-resident-vram0:\t2097152 KiB"]
    client = [f"drm-driver:\txe\ndrm-pdev:\t{DGPU2}\ndrm-client-id:\t7", *lines, "drm-total-cycles-rcs:\t765"]
    machine.put(f"proc/{pid}/fdinfo/9", "\n".join(client))
    machine.link(f"proc/{pid}/fd/9", f"/dev/dri/{node}")


@pytest.mark.parametrize("denied", [[], ["proc/10/fd"]], ids=["with fd", "with CAP_SYS_PTRACE alone"])
@pytest.mark.parametrize("has_class", [True, False])
def test_an_arcs_holders_come_from_fdinfo_which_is_left_unread_while_it_sleeps(machine, denied, has_class):
    open_arc(machine, 10, add_arc(machine, DGPU2, used=3))
    if not has_class:
        shutil.rmtree(machine.root / "sys/class/drm")
    files = Guarded(machine.root, *denied)
    scanner = scanner_of(files)
    assert [(each.pid, each.held) for each in scanner(thorough=True).processes] == [(10, {DGPU2: Held(2 * GIB)})]
    machine.set_power(DGPU2, "suspended")
    files.reads.clear()
    assert scanner(thorough=False).processes == scanner(thorough=True).processes == ()
    assert not [path for path in files.reads if "fdinfo" in path]


@pytest.mark.parametrize("gpu", [DGPU2, "0000:00:02.0"], ids=["a card", "an integrated GPU"])
def test_a_sleeping_xe_leaves_a_radeons_holders_known(machine, gpu):
    open_arc(machine, 10, add_arc(machine, gpu))
    machine.add_process(10, "both", {DGPU: gib(1, 0)})
    machine.set_power(gpu, "suspended")
    files = Guarded(machine.root)
    assert held(scan(files)) == {10: Held(GIB)} and "proc/10/fdinfo/9" not in files.reads


def test_a_quick_scan_looks_only_at_holders_and_newcomers(machine):
    scanner = scanner_of(Files(machine.root))
    machine.add_process(10, "old")
    machine.add_process(11, "holder", {DGPU: gib(1, 0)})
    scanner(thorough=True)
    for pid in (10, 11, 12):
        machine.add_process(pid, "any", {DGPU: gib(2, 0)})
    assert held(scanner(thorough=False)) == {11: Held(2 * GIB), 12: Held(2 * GIB)}
    assert list(held(scanner(thorough=True))) == [10, 11, 12]


@pytest.mark.parametrize(
    ("cgroup", "unit", "container"),
    [
        ("/system.slice/ollama.service", "ollama.service", None),
        ("/user.slice/user-1000.slice/user@1000.service/app.slice/game.scope", "game.scope", None),
        (f"/system.slice/docker-{'ab' * 32}.scope", None, "ab" * 6),
        (f"/kubepods/burstable/pod1/{'cd' * 32}", None, "cd" * 6),
        ("/lxc.payload.llm/system.slice/ollama.service", None, "llm"),
        ("/", None, None),
    ],
)
def test_a_holders_unit_or_container_is_named(machine, cgroup, unit, container):
    machine.add_process(10, "a) b (c", cgroup=cgroup)
    process = Identities(Files(machine.root)).describe(10)
    assert (process.name, process.unit, process.container) == ("a) b (c", unit, container)


POD = "0c1d2e3f-aaaa-4bbb-8ccc-0123456789ab"
POD_SLICE = f"kubepods-burstable-pod{POD.replace('-', '_')}.slice"


@pytest.mark.parametrize(
    ("cgroup", "pod"),
    [
        (f"/kubepods.slice/kubepods-burstable.slice/{POD_SLICE}/cri-containerd-{'cd' * 32}.scope", POD),
        (f"/../../{POD_SLICE}/crio-{'cd' * 32}.scope", POD),
        (f"/system.slice/containerd.service/{POD_SLICE}:cri-containerd:{'cd' * 32}", POD),
        (f"/kubepods/besteffort/pod{POD}/{'cd' * 32}", POD),
        (f"/kubepods/pod{'ef' * 16}/{'cd' * 32}", "ef" * 16),
        (f"/machine.slice/machine-libpod_pod_{'ab' * 32}.slice/libpod-{'cd' * 32}.scope/container", None),
    ],
    ids=["systemd", "from another pod", "containerd's own", "cgroupfs", "static", "podman"],
)
def test_a_holder_shows_its_pod(machine, cgroup, pod):
    machine.add_process(10, "trainer", {DGPU: gib(1, 0)}, cgroup=cgroup)
    (holder,) = sample(machine)[DGPU].holders
    assert (holder.pod, holder.container, holder.unit) == (pod, "cd" * 6, None)


@pytest.mark.parametrize(
    ("parent", "child", "kind"),
    [
        (["ollama", "serve"], ["llama-server", "--port", "4"], "ollama"),
        (["lemond"], ["llama-server"], "lemonade"),
        (["bash"], ["llama-server"], "llama.cpp"),
        (["python3", "/venv/bin/vllm", "serve"], ["VLLM::EngineCor"], "vllm"),
        (["bash"], ["python", "/opt/ComfyUI/main.py"], "comfyui"),
        (["bash"], ["python", "main.py"], None),
        (["bash"], ["ollama", "run", "qwen"], None),
    ],
)
def test_a_process_belongs_to_its_outermost_server(machine, parent, child, kind):
    machine.add_process(10, parent[0], arguments=parent[1:])
    machine.add_process(11, child[0], arguments=child[1:], parent=10)
    assert Identities(Files(machine.root)).describe(11).kind == kind


def test_a_real_listening_socket_is_found(standins):

    server = standins.start(Webhook)
    assert server.port in Identities(Files()).describe(os.getpid()).ports


PIECES = st.sampled_from(
    [
        CLIENT,
        "drm-resident-vram:",
        "MemTotal: ",
        "MemAvailable: ",
        " kB",
        "simd_count ",
        "location_id ",
        DGPU,
        ", ",
        "\n",
    ]
)
NOISE = st.lists(PIECES | st.text(max_size=4) | st.integers(-1, 2**70).map(str), max_size=16).map("".join)


@given(NOISE)
def test_no_text_in_any_file_breaks_a_reader(machine, text):
    machine.add_process(10, "holder", {DGPU: gib(1, 0)})

    class Noisy(Files):
        def read(self, path):
            return super().read(path) if path.endswith(("class", "vendor")) else text

    assert len(Reader(Noisy(machine.root), Settings()).read().readings) == 1
    assert all(process.held[DGPU].vram >= 0 for process in scan(Noisy(machine.root)).processes)


@given(NOISE)
def test_no_output_of_nvidia_smi_breaks_its_parsers(text):
    assert all(row.gpu == DGPU for row in filter(None, map(nvidia_output.parse_row, text.splitlines())))
    assert all(app.pid > 0 for app in nvidia_output.parse_apps(text.splitlines()))
