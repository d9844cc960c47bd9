import re
import subprocess

from tests.support.product import REPOSITORY, Daemon, http
from tests.support.waiting import program


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def test_the_installed_program_runs_away_from_the_checkout(stage, folder, card):
    python = stage / "usr/local/lib/vrammon/bin/python"
    where = subprocess.check_output([python, "-I", "-c", "import vrammon; print(vrammon.__file__)"], text=True)
    assert where.startswith(str(stage))
    argv = [python, "-I", stage / "usr/local/bin/vrammon", "run", "--root", card.machine.root, "--listen", "0"]
    daemon = Daemon(argv, folder / "log", None)
    try:
        daemon.wait_for("listening")
        assert daemon.gpu()["id"] == card.id
        assert http(f"{daemon.url}/page/app.js")[0] == 200
    finally:
        assert daemon.stop() == 0


def test_install_honours_prefix_and_neither_it_nor_uninstall_touches_a_users_configuration(make, folder):
    stage = folder / "a stage"
    config = stage / "etc/vrammon/vrammon.yaml"
    config.parent.mkdir(parents=True)
    config.write_text("interval: 2s\n")

    make("install", DESTDIR=stage, PREFIX="/opt/gpu")
    assert (
        "\nExecStart=/opt/gpu/bin/vrammon run\n" in (stage / "opt/gpu/lib/systemd/system/vrammon.service").read_text()
    )
    assert (stage / "opt/gpu/bin/vrammon").read_text().startswith("#!/opt/gpu/lib/vrammon/bin/python")
    assert (stage / "opt/gpu/lib/sysusers.d/vrammon.conf").exists()

    make("uninstall", DESTDIR=stage, PREFIX="/opt/gpu")
    assert files_under(stage) == ["etc/vrammon/vrammon.yaml"]
    assert config.read_text() == "interval: 2s\n"


def test_systemd_knows_every_key_of_the_unit_and_its_drop_in(folder):
    unit = (REPOSITORY / "systemd/vrammon.service").read_text() + (REPOSITORY / "systemd/holders.conf").read_text()
    (folder / "vrammon.service").write_text(unit.replace("/usr/local/bin/vrammon", program("true")))
    argv = [program("systemd-analyze"), "verify", "--recursive-errors=no", folder / "vrammon.service"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_unit_is_hardened():
    argv = [program("systemd-analyze"), "security", "--offline=true", REPOSITORY / "systemd/vrammon.service"]
    report = subprocess.run(argv, capture_output=True, text=True).stdout
    assert float(re.search(r"exposure level for vrammon.service: ([0-9.]+)", report)[1]) <= 2.5
