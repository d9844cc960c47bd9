"""The systemd service, for the system or for one user."""

import grp
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from vrammon.settings import places

GROUP = "vrammon"
MARK = "# Written by `vrammon setup`, which may rewrite it. Put your own settings in a drop-in.\n"
TEMPLATE_PROGRAM = "/usr/local/bin/vrammon"
HIDDEN_FROM_THE_SERVICE = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")
PATIENCE_S = 120.0


class ServiceError(Exception):
    pass


def program() -> list[str]:
    path = os.path.abspath(sys.argv[0])
    return [sys.executable, "-m", "vrammon"] if path.endswith("__main__.py") else [path]


def group() -> str | None:
    """The daemon's, if root may give it a file."""
    return GROUP if os.geteuid() == 0 and any(each.gr_name == GROUP for each in grp.getgrall()) else None


def is_hidden_from_the_service(path: str | Path) -> bool:
    return any(
        each.is_relative_to(folder) for each in (Path(path), Path(path).resolve()) for folder in HIDDEN_FROM_THE_SERVICE
    )


def why_root_may_not_run_it() -> str | None:
    """Whoever can change the program would become the daemon."""
    for path in (program()[0], sys.executable, sys.prefix, __file__):
        if is_hidden_from_the_service(path):
            return f"{path} is in a home or temporary directory, which the daemon cannot see"
        real = Path(path).resolve()
        for each in (real, *real.parents, *Path(path).parents):
            if (found := each.stat()).st_uid or found.st_mode & 0o002 or (found.st_gid and found.st_mode & 0o020):
                return f"others than root may change {each}"
    return None


class Service:
    def __init__(self, arguments: Sequence[str]) -> None:
        """`arguments` follow the command's name."""
        self.is_system, self._arguments = os.geteuid() == 0, arguments
        self._systemctl = ["systemctl"] if self.is_system else ["systemctl", "--user"]
        home = places.system("etc/systemd/system") if self.is_system else places.user_config_home() / "systemd/user"
        self.path, self._users = home / "vrammon.service", places.system("etc/sysusers.d/vrammon.conf")
        sudoer = os.environ.get("SUDO_USER", "")
        self.member = sudoer if re.fullmatch(r"(?!root$)[\w.-]+", sudoer) else None

    def is_possible(self) -> bool:
        try:
            run(*self._systemctl, "show-environment")
        except ServiceError:
            return False
        return True

    def unit_to_write(self) -> str | None:
        """None where a package, `make install` or the user has put one."""
        text = _template("vrammon.service" if self.is_system else "vrammon-user.service")
        command = " ".join(map(_quoted, program()))
        arguments = "".join(f" {_quoted(each).replace('$', '$$')}" for each in self._arguments)
        text = re.sub(rf"{TEMPLATE_PROGRAM} (\S+)", lambda found: f"{command} {found[1]}{arguments}", text)
        if self.path.exists():
            return MARK + text if self.path.read_text(errors="replace").startswith(MARK) else None
        shipped = (places.system(f"{prefix}/lib/systemd/system/vrammon.service") for prefix in ("usr/local", "usr"))
        return (
            None
            if self.is_system and any(path.exists() and path.read_text() == text for path in shipped)
            else MARK + text
        )

    def is_installed(self) -> bool:
        """Whether `setup` has written the unit for these very arguments."""
        return self.path.exists() and self.path.read_text(errors="replace") == self.unit_to_write()

    def add_user(self) -> None:
        """Makes the daemon's user, and adds the member once. From a file, a removed member would be added again."""
        if not self.is_system:
            return
        user = _template("vrammon.sysusers")
        if self._users.exists():
            if re.sub(rf"(?m)^m \S+ {GROUP}\n", "", self._users.read_text(errors="replace")) == user:
                self._users.unlink()  # An earlier release's `setup` wrote it.
            else:
                run("systemd-sysusers", str(self._users))
        membership = [f"m {self.member} {GROUP}"] if self.member else []
        run("systemd-sysusers", "--inline", user.strip(), *membership)

    def start(self) -> None:
        if unit := self.unit_to_write():
            write_for_all(self.path, unit)
        run(*self._systemctl, "daemon-reload")
        try:
            run(*self._systemctl, "enable", "--now", "vrammon")
        except ServiceError as error:
            raise ServiceError(f"{error}\nSee `{' '.join(self._systemctl)} status vrammon`.") from None


def _template(name: str) -> str:
    return (files(__package__) / name).read_text()


def _quoted(word: str) -> str:
    """As systemd.syntax(7) has it."""
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("%", "%%")
    return escaped if re.fullmatch(r"[\w./+=:@-]+", word) else f'"{escaped}"'


def write_for_all(path: Path, text: str) -> None:
    """Writes a file that anyone may read."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o644)


def run(*argv: str) -> None:
    """Runs a command, and raises ServiceError if it fails."""
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=PATIENCE_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ServiceError(f"`{' '.join(argv)}` could not be run: {error}") from None
    if done.returncode:
        raise ServiceError(f"`{' '.join(argv)}` failed: {' '.join(done.stderr.split())[:300]}")
