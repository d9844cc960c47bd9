"""Shows and installs the permission with which the system's daemon starts and stops its services."""

from collections.abc import Iterator

from vrammon.discovery.permission import INSTALL_POLKIT, Permission, has_polkit
from vrammon.setup import units


def plan(permission: Permission) -> Iterator[str]:
    """Yields the lines that show what would change, with the whole text of each file."""
    if permission.to_write:
        yield "These files let the user vrammon start and stop its services, and nothing else:"
    for path, text in permission.to_write.items():
        yield f"  {path}"
        yield from (f"    {line}".rstrip() for line in text.splitlines())
    for path in permission.to_remove:
        yield f"{path} is no longer needed, and will be removed."


def remarks(permission: Permission) -> Iterator[str]:
    for name, why in permission.left_out.items():
        yield f"{name} has no permission: {why}. Correct that, and run `vrammon setup` again."
    if permission.orders and not has_polkit():
        yield f"vrammon cannot start or stop a service without polkit. {INSTALL_POLKIT}"


def install(permission: Permission) -> None:
    """Raises OSError or ServiceError. polkit notices a change by itself."""
    # The rule is the last to be written and the first to be removed, so it names no unit that is missing.
    for path, text in permission.to_write.items():
        units.write_for_all(path, text)
    for path in permission.to_remove:
        path.unlink()
    if permission.to_write or permission.to_remove:
        units.run("systemctl", "daemon-reload")
