"""shell_help.py SHARE: writes the man page and the shells' completions under that folder, from the commands' help."""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from vrammon.cli import main
from vrammon.values.version import VERSION


class AutoloadedZsh(ZshComplete):
    func_name = "_vrammon"  # unless it replaces the function that its file stands for, the second Tab does nothing


COMPLETIONS = {
    "bash-completion/completions/vrammon": BashComplete,
    "zsh/site-functions/_vrammon": AutoloadedZsh,
    "fish/vendor_completions.d/vrammon.fish": FishComplete,
}


def roff(text: str) -> str:
    """One paragraph. `\\&` keeps a leading dot or quote from being taken for a request."""
    return "\\&" + " ".join(text.replace("\b", "").split()).replace("\\", "\\e").replace("-", "\\-")


def command_sections() -> Iterator[str]:
    outer = click.Context(main, info_name="vrammon")
    for name in main.list_commands(outer):
        command = main.get_command(outer, name)
        context = click.Context(command, outer, info_name=name)
        yield ".SS\n" + roff(" ".join([context.command_path, *command.collect_usage_pieces(context)]))
        yield "\n.PP\n".join(map(roff, inspect.cleandoc(command.help).split("\n\n")))
        for usage, meaning in filter(None, (option.get_help_record(context) for option in command.params)):
            yield f".TP\n\\fB{roff(usage)}\\fR\n{roff(meaning)}"


def man_page() -> str:
    frame = Path(__file__).with_name("vrammon.1.in").read_text()
    return frame.replace("@VERSION@", VERSION).replace("@COMMANDS@", "\n".join(command_sections()))


if __name__ == "__main__":
    texts = {path: shell(main, {}, "vrammon", "_VRAMMON_COMPLETE").source() for path, shell in COMPLETIONS.items()}
    for path, text in (texts | {"man/man1/vrammon.1": man_page()}).items():
        file = Path(sys.argv[1], path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
