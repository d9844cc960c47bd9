"""The Debian package, with the real dpkg and systemd, in a root that is thrown away and that has no network."""

import json
import re
import shutil

import pytest

from tests.ship.steps import OLD_USERS, chat_through_the_gate, cuts_nothing, files_under, make, succeed
from tests.support.waiting import eventually, program
from vrammon.values.version import VERSION

pytestmark = [pytest.mark.shipping, pytest.mark.timeout(600)]

CONFIG, HISTORY = "/etc/vrammon/vrammon.yaml", "/var/lib/vrammon/history.jsonl"
LATER = "99.0"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    program("dpkg")
    dist = tmp_path_factory.mktemp("dist")
    make("deb", f"DIST={dist}", DPKG_DEB_COMPRESSOR_TYPE="none")
    (built,) = dist.iterdir()
    assert built.name == f"vrammon_{VERSION}_{succeed('dpkg', '--print-architecture')}.deb"
    return built


@pytest.fixture
def unpacked(package, folder):
    succeed("dpkg-deb", "--raw-extract", package, folder / "unpacked")
    return folder / "unpacked"


def test_it_lies_under_usr_and_runs_as_unpacked(unpacked, card):
    files = files_under(unpacked)
    assert [name for name in files if not name.startswith(("usr/", "DEBIAN/"))] == [CONFIG.lstrip("/")]
    assert (unpacked / "DEBIAN/conffiles").read_text() == f"{CONFIG}\n"
    assert {
        "usr/lib/systemd/system/vrammon.service",
        "usr/lib/sysusers.d/vrammon.conf",
        "usr/share/bash-completion/completions/vrammon",
        "usr/share/fish/vendor_completions.d/vrammon.fish",
        "usr/share/man/man1/vrammon.1.gz",
        "usr/share/vrammon/holders.conf",
        "usr/share/zsh/vendor-completions/_vrammon",
    } <= set(files)

    status = json.loads(succeed(unpacked / "usr/bin/vrammon", "status", "--json", "--root", card.machine.root))
    assert status["gpus"][0]["id"] == card.id
    assert files_under(unpacked) == files


def test_install_setup_upgrade_remove_and_purge(package, unpacked, systemd, ollama_under_systemd, folder):
    shutil.copy(package, folder / "out/first.deb")
    for name in ("DEBIAN/control", "usr/lib/vrammon/vrammon/values/version.py"):
        (unpacked / name).write_text((unpacked / name).read_text().replace(VERSION, LATER))
    succeed("dpkg-deb", "-Znone", "--build", unpacked, folder / "out/later.deb")
    # These name the machine's users and its man pages' index. It may have a vrammon of its own, too.
    systemd.out("rm", "-f", "/var/lib/dpkg/statoverride", "/var/lib/dpkg/triggers/File", "/usr/sbin/policy-rc.d")
    systemd.out("dpkg", "--purge", "vrammon")

    systemd.out("dpkg", "--install", "/out/first.deb")
    assert [systemd.show(name) for name in ("LoadState", "ActiveState")] == ["loaded", "inactive"]
    assert systemd.out("id", "-gn", "vrammon") == "vrammon"

    systemd.out("vrammon", "setup", "--yes", SUDO_USER="member")
    assert systemd.show("FragmentPath") == "/usr/lib/systemd/system/vrammon.service"
    status = systemd.status("member")
    assert systemd.in_its_network(lambda: chat_through_the_gate(status)) == 200
    systemd.out("vrammon", "unload", "chat", user="member")
    eventually(lambda: systemd.run("cat", HISTORY).stdout)
    kept = systemd.out("cat", CONFIG, HISTORY)

    systemd.put("sysusers.d/vrammon.conf", OLD_USERS)
    cuts_nothing(systemd, ollama_under_systemd, status, lambda: systemd.out("dpkg", "--install", "/out/later.deb"))
    assert re.findall(r'"version": "(.*?)"', systemd.log) == [VERSION, LATER]
    assert systemd.out("id", "-Gn", "stranger") == "stranger"
    assert [systemd.show(name) for name in ("UnitFileState", "SubState")] == ["enabled", "running"]
    assert systemd.out("cat", CONFIG, HISTORY) == kept
    receipts = json.loads(systemd.out("vrammon", "history", "--json", user="member"))["receipts"]
    assert [each["model"] for each in receipts] == ["chat"]
    assert systemd.in_its_network(lambda: chat_through_the_gate(status)) == 200

    # The overlay marks what it hides with a character device.
    in_usr = "find", "/.changes/usr", "/usr/lib/systemd/system", "-name", "*vrammon*", "-not", "-type", "c"
    assert "/usr/bin/vrammon" in systemd.out(*in_usr)
    assert "swap back the ports" in systemd.out("dpkg", "--remove", "vrammon")
    assert (systemd.show("ActiveState"), systemd.out(*in_usr)) == ("inactive", "")
    assert systemd.out("cat", CONFIG, HISTORY) == kept

    for path in ("polkit-1/rules.d/50-vrammon-services.rules", "systemd/system/vrammon-container-stop-a.service"):
        systemd.put(path, "")
    systemd.out("dpkg", "--purge", "vrammon")
    left = systemd.out("find", "/etc", "/var", "-name", "*vrammon*", "-not", "-name", "vrammon.service.d")
    assert left == ""
