"""The manifests on a real control plane, and the pod that it makes of them in namespaces of the test's own."""

import json
import os
import re
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import yaml

from tests.ship.pods import project, running
from tests.ship.steps import run, succeed
from tests.support.product import REPOSITORY
from tests.support.waiting import eventually, free_port, program, require
from vrammon.values.text import GIB

pytestmark = [pytest.mark.shipping, pytest.mark.timeout(300)]

MANIFESTS = REPOSITORY / "config/kubernetes"
POD_UID = "3f2a9c1e-7b44-4d0a-9e11-5c8d2b6a7f90"
NODES = {
    "plain": ({}, None),
    "amd": ({}, "amd.com/gpu"),
    "nvidia": ({"nvidia.com/gpu.present": "true", "vrammon-gate": "true"}, "nvidia.com/gpu"),
    "control": ({}, "node-role.kubernetes.io/control-plane"),
    "windows": ({"kubernetes.io/os": "windows"}, None),
}


class Cluster:
    def __init__(self, kubeconfig):
        self._kubectl = program("kubectl"), f"--kubeconfig={kubeconfig}", f"--cache-dir={kubeconfig.parent}/cache"
        self._folder = kubeconfig.parent

    def run(self, *arguments):
        return run(*self._kubectl, *arguments)

    def out(self, *arguments):
        return succeed(*self._kubectl, *arguments)

    def get(self, *what):
        return json.loads(self.out("get", "--namespace=vrammon", "--output=json", *what))

    def file_of(self, *objects):
        (self._folder / "objects.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
        return f"--filename={self._folder}/objects.json"

    def deploy(self, kustomization):
        self.out("apply", "--validate=strict", "--warnings-as-errors", "--kustomize", kustomization)

    def pods(self, count):
        """By node. Nothing schedules or starts them."""
        pods = eventually(lambda: len(found := self.get("pods")["items"]) >= count and found)
        terms = (
            pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] for pod in pods
        )
        nodes = (each["nodeSelectorTerms"][0]["matchFields"][0]["values"][0] for each in terms)
        return dict(zip(nodes, pods, strict=True))


@contextmanager
def started(folder, name, *arguments):
    with (folder / f"{name}.log").open("w") as log:
        process = subprocess.Popen([program(name), *arguments], stdout=log, stderr=log, cwd=folder)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _node(name, labels, taint):
    metadata = {"name": name, "labels": {"kubernetes.io/os": "linux"} | labels}
    taints = [{"key": taint, "effect": "NoSchedule"}] if taint else []
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"taints": taints}}


def _operators_kind(kind):
    """Any fields pass: the operator's own definitions are not at hand."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": versions,
        },
    }


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    succeed("openssl", "genrsa", "-out", folder / "accounts.key")
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/apiserver.crt"}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    etcd = f"--listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peers}"
    etcd += f" --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
    apiserver = f"""--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
        --cert-dir=. --token-auth-file=tokens.csv --authorization-mode=RBAC --endpoint-reconciler-type=none
        --service-account-issuer=test --service-account-key-file=accounts.key
        --service-account-signing-key-file=accounts.key --service-cluster-ip-range=10.0.0.0/24
        --disable-admission-plugins=TaintNodesByCondition"""
    controllers = "--kubeconfig=kubeconfig --secure-port=0 --leader-elect=false --controllers=daemonset,serviceaccount"
    with ExitStack() as parts:
        parts.enter_context(started(folder, "etcd", *etcd.split()))
        parts.enter_context(started(folder, "kube-apiserver", *apiserver.split()))
        cluster = Cluster(folder / "kubeconfig")
        eventually(lambda: cluster.run("get", "--raw=/readyz").returncode == 0)
        parts.enter_context(started(folder, "kube-controller-manager", *controllers.split()))
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}
        nodes = (_node(name, *traits) for name, traits in NODES.items())
        kinds = map(_operators_kind, ("PodMonitor", "PrometheusRule"))
        cluster.out("create", cluster.file_of(runtime | {"handler": "nvidia"}, *nodes, *kinds))
        cluster.out("wait", "--for=condition=established", "crd", "--all")
        yield cluster


@pytest.fixture
def cluster(control_plane):
    yield control_plane
    control_plane.out("delete", "--namespace=vrammon", "daemonsets", "--all")

    def is_empty():
        return control_plane.out("delete", "--namespace=vrammon", "pods", "--all") == "No resources found"

    eventually(is_empty)


def overlay(folder, text):
    """A user's kustomization, beside a clone called vrammon."""
    shutil.copytree(MANIFESTS, folder / "overlay/vrammon/config/kubernetes", dirs_exist_ok=True)
    (folder / "overlay/kustomization.yaml").write_text(text)
    return folder / "overlay"


def with_component(folder, name):
    base = "vrammon/config/kubernetes"
    return overlay(folder, yaml.safe_dump({"resources": [base], "components": [f"{base}/{name}"]}))


@pytest.fixture(scope="module")
def image(clone, tmp_path_factory):
    """The Containerfile's first stage, on this machine: only what it copies, and its make command."""
    folder, text = tmp_path_factory.mktemp("image"), (clone / "config/Containerfile").read_text()
    for *sources, _ in map(str.split, re.findall("^COPY (?!--from)(.*)", text, re.MULTILINE)):
        succeed("cp", "-r", *sources, folder, cwd=clone)
    succeed(
        *re.search("^RUN (make .*)", text, re.MULTILINE)[1].replace("/stage", f"{folder}/stage").split(), cwd=folder
    )
    words = dict(re.findall("^(ENV|ENTRYPOINT|CMD|USER) (.*)", text, re.MULTILINE))
    program("tini")
    return SimpleNamespace(
        local=folder / "stage/usr/local",
        variables=dict(each.split("=") for each in words["ENV"].split()),
        entrypoint=json.loads(words["ENTRYPOINT"]),
        arguments=json.loads(words["CMD"]),
        user=words["USER"],
    )


def test_linux_nodes_get_a_pod_that_is_restricted_but_for_its_host_paths(cluster):
    cluster.deploy(MANIFESTS)
    pods = cluster.pods(3)
    assert pods.keys() == {"plain", "amd", "nvidia"}

    label = "label", "--dry-run=server", "--overwrite", "namespace/vrammon"
    complaints = cluster.run(*label, "pod-security.kubernetes.io/enforce=restricted").stderr
    assert re.findall(r"other pods\): (.*)", complaints) == ["restricted volume types"]
    assert pods["amd"]["spec"]["containers"][0]["resources"]["limits"].keys() == {"cpu", "memory"}
    mounts = pods["amd"]["spec"]["containers"][0]["volumeMounts"]
    assert [each["recursiveReadOnly"] for each in mounts if each["mountPath"].startswith("/host/")] == [
        "IfPossible"
    ] * 2


def test_the_gates_service_selects_only_the_nodes_that_have_the_server(cluster, folder):
    cluster.deploy(with_component(folder, "gate"))
    ((node, pod),) = cluster.pods(1).items()
    wanted = eventually(lambda: cluster.get("daemonset/vrammon")["status"]["desiredNumberScheduled"])
    assert (node, wanted) == ("nvidia", 1)
    assert cluster.get("service/vrammon-gate")["spec"]["selector"].items() <= pod["metadata"]["labels"].items()


def test_the_manuals_kustomization_applies_with_every_component(cluster, folder):
    example = re.search("```yml\n(.*?)```", (REPOSITORY / "docs/reference/kubernetes.md").read_text(), re.DOTALL)[1]
    kustomization = overlay(folder, example)
    (kustomization / "vrammon.yaml").write_text("interval: 2s\n")
    cluster.deploy(kustomization)

    ((node, pod),) = cluster.pods(1).items()
    (container,) = pod["spec"]["containers"]
    assert (node, pod["spec"]["runtimeClassName"], pod["spec"]["hostPID"]) == ("nvidia", "nvidia", True)
    assert container["securityContext"]["capabilities"] == {"add": ["SYS_PTRACE"], "drop": ["ALL"]}
    assert container["image"] == "registry.example/vrammon:latest"
    assert cluster.get("configmap/vrammon")["data"] == {"vrammon.yaml": "interval: 2s\n"}

    monitor, labels = cluster.get("podmonitor/vrammon")["spec"], pod["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items() and labels[monitor["jobLabel"]] == "vrammon"
    assert [each["port"] for each in monitor["podMetricsEndpoints"]] == [each["name"] for each in container["ports"]]
    assert cluster.get("prometheusrule/vrammon")["spec"]["groups"][0]["name"] == "vrammon"


@contextmanager
def pod_on(node, cluster, image, folder, mounts=()):
    require(os.geteuid() == 0, "root, to make namespaces")
    spec = cluster.pods(3)["amd"]["spec"]
    project(folder / "config", cluster.get("configmap/vrammon")["data"])
    with running(spec, image, node.root, folder, mounts) as pod:
        yield spec, pod
        assert [line for line in pod.daemon.logged() if line["severity"] == "error"] == []


def test_the_pod_reads_its_node_answers_its_probes_and_follows_the_configmap(cluster, image, card, folder):
    card.hold("trainer", 12)
    card.machine.add_process(500, "python", {card.id: (12 * GIB, 0)}, cgroup=f"/../../pod{POD_UID}/{'c' * 64}")
    cluster.deploy(MANIFESTS)
    with pod_on(card.machine, cluster, image, folder) as (spec, pod):
        (container,) = spec["containers"]
        assert container["args"] == image.arguments
        assert pod.exec("sh", "-c", "echo $(id -u):$(id -g)").stdout.strip() == image.user
        for probe in (container[name]["httpGet"] for name in ("readinessProbe", "livenessProbe")):
            assert pod.get(probe["path"], probe["port"]) == (200, "ok\n")
        assert f'vrammon_pressure_ratio{{gpu="{card.id}"}} 0.5' in pod.get("/metrics", "metrics")[1]
        assert pod.get("/api/v1/status", "metrics")[0] == 403

        status = pod.status()
        assert status["daemon"] and [each["pod"] for each in status["gpus"][0]["holders"]] == [POD_UID]
        read_only = pod.exec("findmnt", "--list", "--noheadings", "--options=ro", "--output=target").stdout.split()
        assert {"/", "/host/sys", "/host/proc", "/etc/vrammon"} <= set(read_only)

        change = {"data": {"vrammon.yaml": "thresholds: {warning: {above: 40%}}"}}
        cluster.out("patch", "--namespace=vrammon", "configmap/vrammon", "--patch", json.dumps(change))
        project(folder / "config", cluster.get("configmap/vrammon")["data"])
        eventually(lambda: pod.status()["gpus"][0]["level"] == "warning")

        assert pod.terminate() == 0
        assert [line["event"] for line in pod.daemon.logged() if line["severity"] != "info"] == ["level changed"]
        assert (folder / "state/levels.jsonl").exists()


@pytest.mark.parametrize("component", [None, "holders"])
def test_only_the_holders_component_opens_another_users_fdinfo(cluster, image, card, folder, component):
    """A real process's folder is put among the simulated node's, since only the kernel can refuse this."""
    cluster.deploy(with_component(folder, component) if component else MANIFESTS)
    (card.machine.root / "proc/600").mkdir()
    require(os.geteuid() == 0, "root, to make namespaces")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=2001) as other:
        mounts = "--ro-bind", f"/proc/{other.pid}", "/host/proc/600"
        with pod_on(card.machine, cluster, image, folder, mounts) as (_, pod):
            assert pod.status()["gpus"][0]["state"] == "active"
            done = pod.exec("cat", "/host/proc/600/fdinfo/0")
            assert "pos:" in done.stdout if component else "Permission denied" in done.stderr
