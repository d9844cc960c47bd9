"""The software GPU as a fixture."""

import itertools
from contextlib import ExitStack

import pytest

from tests.softgpu.machine import Machine


@pytest.fixture
def softgpu(folder):
    """Makes machines that last until the test ends: `softgpu(4096)` has one card of 4096 MiB."""
    numbers = itertools.count()
    with ExitStack() as machines:

        def make(*card_mib, **options):
            return machines.enter_context(Machine(folder / f"softgpu{next(numbers)}", *card_mib, **options))

        yield make
