"""A workflow's digest follows its models and sizes, and its ports follow the addresses in it."""

import json

import pytest

from vrammon.servers.comfyui_workflow import read_workflow

NODES = {
    "1": {"ckpt_name": "sd15.safetensors"},
    "2": {"text": "a cat", "clip": ["1", 1]},
    "3": {"width": ["6", 0], "height": 512, "batch_size": 1, "length": 33},
    "4": {"seed": 1, "steps": 20, "sampler_name": "euler", "model": ["1", 0], "positive": ["2", 0]},
    "5": {"filename_prefix": "cat", "lora_1": {"on": True, "lora": "a.safetensors"}},
    "6": {"value": 512},
}


def read(nodes):
    return read_workflow(json.dumps({number: {"inputs": inputs} for number, inputs in nodes.items()}).encode())


def changed(number, **inputs):
    return read(NODES | {number: NODES[number] | inputs})


@pytest.mark.parametrize(
    ("number", "inputs"),
    [
        ("2", {"text": "a dog, embedding:bad.pt"}),
        ("4", {"seed": 2, "steps": 30, "sampler_name": "ddim", "cfg": float("nan")}),
        ("5", {"filename_prefix": "dog"}),
    ],
)
def test_another_prompt_or_seed_keeps_the_digest(number, inputs):
    assert changed(number, **inputs).digest == read(NODES).digest


def test_the_order_of_the_nodes_keeps_the_digest():
    assert read(dict(reversed(NODES.items()))).digest == read(NODES).digest


@pytest.mark.parametrize(
    ("number", "inputs"),
    [
        ("1", {"ckpt_name": "flux.safetensors"}),
        ("1", {"weight_dtype": "fp8_e4m3fn"}),
        ("3", {"height": 1024}),
        ("3", {"batch_size": 4}),
        ("3", {"length": 81}),
        ("5", {"lora_1": {"lora": "b.safetensors"}}),
        ("6", {"value": 1024}),
    ],
)
def test_another_model_or_size_changes_the_digest(number, inputs):
    assert changed(number, **inputs).digest != read(NODES).digest


@pytest.mark.parametrize(
    ("inputs", "ports"),
    [
        ({"url": "http://127.0.0.1:11434"}, {11434}),
        ({"value": " http://[::1]:8080/v1 "}, {8080}),
        ({"base_url": "https://example.org/v1"}, {443}),
        ({"host": "localhost", "port": 11434}, {11434}),
        ({"ip": "127.0.0.1", "server_port": "1234"}, {1234}),
        ({"server_address": "gpubox:11434"}, {11434}),
        ({"aspect_ratio": "16:9", "model": "gemma:7", "port": 99999}, set()),
    ],
)
def test_the_ports_that_a_workflow_calls(inputs, ports):
    assert {call.port for call in read(NODES | {"7": inputs}).calls} == ports


def test_workflows_that_cannot_be_read_share_no_digest():
    texts = [b'{"1": {"inputs": {"wid', b"[]", b"null", b"[" * 100_000, b'{"1": 5, "2": {"inputs": {"a": [[]]}}}']
    assert len({read_workflow(text).digest for text in texts}) == len(texts)


@pytest.mark.parametrize(("model", "called"), [("qwen3:4b", "qwen3:4b"), (["99", 0], "")], ids=["named", "computed"])
def test_the_model_that_a_workflow_calls(model, called):
    workflow = read(NODES | {"7": {"url": "http://127.0.0.1:11435", "model": model}})
    assert workflow.calls == {(11435, called)}
