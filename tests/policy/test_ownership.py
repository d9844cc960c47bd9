from tests.support.machines import APU, DGPU, DGPU2
from vrammon.policy.state.ownership import join
from vrammon.values.hardware import Card, Held, Measure, Process
from vrammon.values.models import Listed, Traits
from vrammon.values.text import GIB, MIB

CARDS = {gpu: Card(id=gpu, vendor="amd", name="", unified=gpu == APU) for gpu in (DGPU, DGPU2, APU)}


def process(pid, gpu=DGPU, size=4, **more):
    return Process(pid=pid, name=f"process{pid}", held={gpu: Held(size * GIB)}, **more)


def joined(models, processes=(), gpus=tuple(CARDS), kind="ollama", **traits):
    server = Traits(name="server", address="server", kind=kind, port=8000, **traits.pop("server", {}))
    return join([(server, models)], processes, {gpu: CARDS[gpu] for gpu in gpus})


def places(ownership):
    return {model.name: model.gpus for model in ownership.places.values()}


def holders(ownership, used):
    found, unowned = ownership.holders_of(Measure(card=CARDS[DGPU], at=0, used=used * GIB))
    return [(holder.name, holder.server, holder.pid) for holder in found], unowned / GIB


def test_without_processes_a_model_is_on_the_only_gpu_or_the_only_discrete_one_or_left_open():
    model = [Listed("m", GIB)]
    assert places(joined(model, gpus=[APU])) == {"m": {APU: GIB}}
    assert places(joined(model, gpus=[APU, DGPU])) == {"m": {DGPU: GIB}}
    assert places(joined(model)) == {"m": {}}


def test_the_setting_comes_before_processes():
    ownership = joined([Listed("m", GIB)], [process(1, kind="ollama")], server={"gpus": (DGPU2,)})
    assert places(ownership) == {"m": {DGPU2: GIB}}


def test_a_model_is_found_by_port_by_pid_or_by_weights():
    models = [Listed("port", port=41), Listed("pid", pid=20), Listed("weights", weights="blob")]
    processes = [
        process(1, DGPU, ports=frozenset({41})),
        process(2, DGPU2, ancestors=(20,)),
        process(3, APU, kind="ollama", weights="blob"),
    ]
    expected = {"port": {DGPU: 4 * GIB}, "pid": {DGPU2: 4 * GIB}, "weights": {APU: 4 * GIB}}
    assert places(joined(models, processes)) == expected


def test_a_small_context_on_another_gpu_does_not_put_the_model_there():
    runner = Process(pid=1, name="", kind="ollama", held={DGPU: Held(9 * GIB), APU: Held(0, 12 * MIB)})
    assert places(joined([Listed("m")], [runner])) == {"m": {DGPU: 9 * GIB}}


def test_a_model_and_its_process_are_one_holder():
    ownership = joined([Listed("m", 3 * GIB)], [process(1, kind="ollama"), process(2, size=1)])
    assert holders(ownership, 6) == ([("m", "server", 1), ("process2", None, 2)], 1)


def test_models_stand_in_for_runners_that_cannot_be_told_apart():
    runners = [process(pid, kind="ollama") for pid in (1, 2)]
    ownership = joined([Listed("a", 4 * GIB), Listed("b", 3 * GIB)], runners)
    assert holders(ownership, 8) == ([("a", "server", None), ("b", "server", None)], 1)


def test_a_model_whose_process_was_not_recognised_is_not_listed_twice():
    assert holders(joined([Listed("m", 4 * GIB)], [process(1)], gpus=[DGPU]), 4) == ([("process1", None, 1)], 0)


def test_a_server_of_the_same_kind_on_another_port_is_not_taken_for_it():
    other = process(1, kind="vllm", ports=frozenset({9000}), kind_ports=frozenset({9000}))
    assert places(joined([Listed("m")], [other], kind="vllm")) == {"m": {}}


def test_the_unit_setting_claims_a_services_processes():
    ownership = joined([Listed("m")], [process(1, DGPU2, unit="tts.service")], kind="command", server={"unit": "tts"})
    assert places(ownership) == {"m": {DGPU2: 4 * GIB}}


def test_a_model_of_unknown_size_may_hold_whatever_nobody_else_owns():
    ownership = joined([Listed("m")], [process(1, size=10)], gpus=[DGPU])
    gpu = Measure(card=CARDS[DGPU], at=0, used=16 * GIB, available=8 * GIB, pool=24 * GIB)
    assert ownership.bytes_of(ownership.on_gpu[DGPU], gpu, ownership.holders_of(gpu)[1]) == 6 * GIB
