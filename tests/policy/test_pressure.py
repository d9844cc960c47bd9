from hypothesis import given
from hypothesis import strategies as st

from vrammon.policy.gpus.pressure import measure
from vrammon.settings import Settings
from vrammon.values.hardware import Card, Host, Pool, Reading

BYTES = st.integers(0, 2**40)
POOLS = st.builds(Pool, st.none() | BYTES, st.none() | BYTES)
HOSTS = st.none() | st.builds(Host, total=st.integers(1, 2**40), available=BYTES, cma_free=BYTES)


@given(st.sampled_from(["amd", "nvidia"]), st.none() | st.booleans(), POOLS, POOLS, HOSTS)
def test_no_byte_count_is_below_zero_and_no_ratio_above_one(vendor, unified, vram, gtt, host):
    card = Card(id="0000:03:00.0", vendor=vendor, name="", unified=unified)
    gpu = measure(Reading(card=card, at=0, vram=vram, gtt=gtt), host, Settings())
    assert all(0 <= ratio <= 1 for ratio in (gpu.pressure, gpu.combined) if ratio is not None)
    assert gpu.available >= 0 if gpu.pressure is not None else gpu.cause and gpu.available is None
