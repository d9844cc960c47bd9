"""Runs a command inside the test's own process, which costs a twentieth of starting it."""

import json
from subprocess import CompletedProcess

from click.testing import CliRunner

from vrammon import cli


def call(*arguments, typed=None, **variables):
    arguments = list(map(str, arguments))
    result = CliRunner().invoke(cli.main, arguments, input=typed, env=variables, catch_exceptions=False)
    return CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)


class Commands:
    """As `Product`'s own methods, and on its configuration and machine. Not for `exec`, which becomes its command."""

    def __init__(self, product):
        self._product = product

    def run(self, command, *arguments, **variables):
        return call(*self._product.argv(command, *arguments)[1:], **variables)

    def out(self, command, *arguments, **variables):
        done = self.run(command, *arguments, **variables)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def words(self, command, *arguments):
        """What it prints, whatever its exit status, without the breaks of its lines."""
        return " ".join(self.run(command, *arguments).stdout.split())

    def json(self, command, *arguments, **variables):
        return json.loads(self.run(command, "--json", *arguments, **variables).stdout)
