"""Seeded random stories in the simulated world, for the property tests.

`STORY_SEEDS=0:500` plays more seeds than usual, and `STORY_SEEDS=17` plays one.
`python -m tests.support.stories.household 17` prints what happens in that story.
"""

import functools
import os

CHOSEN_SEEDS = os.environ.get("STORY_SEEDS")


def seeds(usual_count):
    if not CHOSEN_SEEDS:
        return range(usual_count)
    first, _, end = CHOSEN_SEEDS.partition(":")
    return range(int(first), int(end or int(first) + 1))


@functools.cache
def played(kind):
    """Plays the stories of this kind once, for all the properties that are about them."""
    return [kind(seed).play() for seed in seeds(kind.usual_count)]


def assert_none(stories, faults_of):
    """Fails with every fault that `faults_of` finds in the stories, each under its seed."""
    faults = [f"seed {story.seed}: {fault}" for story in stories for fault in faults_of(story)]
    assert not faults, "\n".join([f"{len(faults)} in {len(stories)} stories", *faults])


def assert_reached(count, least, situation):
    """Fails unless the stories came to a situation that often. A single chosen seed need not."""
    if len(seeds(2)) > 1:
        assert count >= least, f"the stories came to {situation} only {count} times"


def assert_counted(stories, situation, least):
    """The same, for a situation that the stories count themselves."""
    assert_reached(sum(story.reached[situation] for story in stories), least, situation)
