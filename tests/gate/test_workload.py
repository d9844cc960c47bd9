"""A short random workload against the running daemon. `make bench ARGS=workload` has the long one."""

import pytest

from tests.support.workload.clients import Workload

REQUESTS = 20


@pytest.mark.parametrize(("seed", "layout", "visible"), [(1, "one", True), (3, "assigned", False)])
async def test_five_clients_meet_no_failed_load_spill_cut_or_needless_eviction(machine, product, seed, layout, visible):
    score = await Workload(machine, product, seed=seed, layout=layout, visible=visible).play(REQUESTS)
    assert {kind: faults for kind, faults in score.faults.items() if faults} == {}
    assert score.reached["evictions"] >= 2
    assert score.reached["renders"] >= 1
    assert score.reached["with keep_alive 0"] >= 1
