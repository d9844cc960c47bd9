"""Reads the commands and the output in a guide's `console` blocks, and compares that output with the real one."""

import re
from typing import NamedTuple

LEFT_OUT = "..."
# These differ from run to run. Ports, status codes and words must be as the guide has them.
UNSTABLE = re.compile(
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"  # a time
    r"|pid \d+"
    r"|\b[0-9a-f]{12}\b"  # the id of an Ollama model
    r"|[█░│]+"  # the bar of `status`
    r"|\d+ minutes from now"
    r"|\d+ min \d+ s"
    r"|\b\d[\d.]* (?:GiB|MiB|GB|min|s)\b"
    r"|\b\d\d?%"  # This leaves 100% to be compared.
)
TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]|[⠀-⣿] ")  # The last part is the spinner of `ollama`.


class Step(NamedTuple):
    command: str
    output: str

    def shows(self, real_output):
        """Whether this is the real output, apart from unstable figures, line breaks and what it leaves out."""
        parts = re.split(rf"^{re.escape(LEFT_OUT)}$", self.output, flags=re.MULTILINE)
        pattern = ".*".join(re.escape(stable(part)) for part in parts)
        return bool(re.fullmatch(pattern, stable(real_output)))


def steps_of(guide):
    steps = []
    for block in re.findall(r"```console\n(.*?)```", guide.read_text(), re.DOTALL):
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, _, output = step.partition("\n")
            steps.append(Step(command, output))
    return steps


def as_shown(output):
    return TERMINAL_CODES.sub("", output)


def stable(output):
    one_line = " ".join(as_shown(output).split())
    return UNSTABLE.sub("#", one_line)
