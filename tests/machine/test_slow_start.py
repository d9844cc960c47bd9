"""At the real length, which takes half a minute and almost no CPU: several time-outs on the way could cut it short."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.machines import RTX, RTX2, NvidiaSmi
from tests.support.product import quick
from tests.support.waiting import eventually


def test_a_start_that_takes_26_seconds_is_read_by_the_daemon_and_by_a_command(product, machine, folder):
    smi = NvidiaSmi(machine).add(RTX, (16376, 0, 8188), apps=[(7, "python", 8000)]).add(RTX2)
    smi.behave(start_s=26)
    daemon = product.start(quick(interval="1s"))
    with ThreadPoolExecutor() as pool:
        elsewhere = {name: str(folder / "elsewhere") for name in ("XDG_RUNTIME_DIR", "XDG_STATE_HOME")}
        alone = pool.submit(product.json, "status", **elsewhere)
        assert "not answered" in daemon.gpu(RTX)["cause"] and daemon.get("/healthz")[0] == 200
        status = alone.result()
    assert (status["daemon"], status["gpus"][0]["pressure"], len(status["gpus"][0]["holders"])) == (False, 0.5, 1)
    eventually(lambda: daemon.gpu(RTX)["pressure"] == 0.5)
    assert len(smi.calls("--query-gpu")) == 2 and daemon.logged("GPU cannot be measured") == []
