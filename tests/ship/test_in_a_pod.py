"""What the daemon does for Kubernetes: it follows a ConfigMap, and names pods."""

import pytest

from tests.ship.pods import project
from tests.support.waiting import eventually
from vrammon.machine.files import Files
from vrammon.machine.identity import Identities
from vrammon.values.text import GIB

UID, CONTAINER = "3f2a9c1e-7b44-4d0a-9e11-5c8d2b6a7f90", "c0ffee" * 10 + "abcd"
SLICE = f"kubepods-burstable-pod{UID.replace('-', '_')}.slice"


def warning_at(percent):
    return {"vrammon.yaml": f"interval: 100ms\nthresholds: {{warning: {{above: {percent}%}}}}"}


def test_a_changed_configmap_takes_effect_and_a_bad_one_is_refused_once(folder, product, card):
    volume = folder / "volume"
    project(volume, warning_at(80))
    product.config = volume / "vrammon.yaml"
    daemon = product.start(None, "--watch-config")

    project(volume, warning_at(40))
    daemon.wait_for("reloaded")
    eventually(lambda: daemon.metric("vrammon_threshold_ratio", level="warning") == 0.4)

    project(volume, {"vrammon.yaml": "thresholds: {warnign: {above: 70%}}"})
    assert "warnign" in daemon.wait_for("reload refused; the old settings stay")["cause"]
    assert daemon.metric("vrammon_config_last_reload_successful") == 0
    assert daemon.metric("vrammon_threshold_ratio", level="warning") == 0.4

    project(volume, warning_at(60))
    daemon.wait_for("reloaded", 2)
    eventually(lambda: daemon.metric("vrammon_threshold_ratio", level="warning") == 0.6)
    assert daemon.metric("vrammon_config_last_reload_successful") == 1
    assert len([line for line in daemon.logged() if line["event"].startswith("reload")]) == 3


@pytest.mark.parametrize(
    ("cgroup", "pod"),
    [
        (f"/kubepods.slice/kubepods-burstable.slice/{SLICE}/cri-containerd-{CONTAINER}.scope", UID),
        (f"/kubepods.slice/kubepods-burstable.slice/{SLICE}/crio-{CONTAINER}.scope/container", UID),
        (f"/kubepods/besteffort/pod{UID}/{CONTAINER}", UID),
        (f"/../../{SLICE}/cri-containerd-{CONTAINER}.scope", UID),
        (f"/kubepods/burstable/pod{UID.replace('-', '')}/{CONTAINER}", UID.replace("-", "")),
        (f"/system.slice/docker-{CONTAINER}.scope", None),
        (f"/machine.slice/libpod-{CONTAINER}.scope", None),
        (f"/machine.slice/machine-libpod_pod_{CONTAINER}.slice/libpod-{CONTAINER}.scope", None),
    ],
    ids=["containerd", "cri-o", "cgroupfs", "seen from another pod", "static", "docker", "podman", "podman's pod"],
)
def test_the_cgroup_names_the_pod(machine, cgroup, pod):
    machine.add_process(500, "python", cgroup=cgroup)
    process = Identities(Files(machine.root)).describe(500)
    assert (process.pod, process.container) == (pod, CONTAINER[:12])


def test_status_shows_a_holders_pod(product, card):
    card.hold("trainer", 8)
    card.machine.add_process(500, "python", {card.id: (8 * GIB, 0)}, cgroup=f"/kubepods/pod{UID}/{CONTAINER}")
    assert [holder["pod"] for holder in product.json("status")["gpus"][0]["holders"]] == [UID]
    assert f"pod {UID[:8]}" in product.out("status")
