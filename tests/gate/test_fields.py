"""Only the fields that a server's file wants are read from a body."""

import json
import tracemalloc

import pytest

from vrammon.gate.fields import MAX_KEYS, read_fields
from vrammon.servers import KINDS
from vrammon.servers.calls import SHORT_FIELD_BYTES, Call, short_fields
from vrammon.values.text import MIB

WANTED = short_fields("model", "tools")
FORM = "multipart/form-data; boundary=b"


def form(**parts):
    part = '--b\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'
    return ("".join(part.format(*each) for each in parts.items()) + "--b--\r\n").encode()


def other_keys(count):
    return b"".join(b'"k%d":0,' % number for number in range(count))


@pytest.mark.parametrize(
    ("data", "content_type"),
    [
        (b'{"a": {"model": "inner"}, "model": "m", "b": 1}', ""),
        (b'{"model": "first", "mod\\u0065l": "m"}', ""),
        (b'{"a": NaN, "model": "m"} and more', ""),
        (b'{%s"model": "m"}' % other_keys(MAX_KEYS - 1), ""),
        (b'{%s"model": "m"}' % other_keys(MAX_KEYS), ""),
        (b'{%s"model": "m", "a": NaN}' % other_keys(MAX_KEYS), ""),
        (form(language="en", model="m"), FORM),
    ],
    ids=["JSON", "repeated", "loose", "many keys", "too many keys", "too many and loose", "form"],
)
def test_only_wanted_fields_are_kept(data, content_type):
    assert read_fields(data, content_type, WANTED) == {"model": b'"m"'}


def test_a_name_matches_in_any_case_and_keeps_its_spelling():
    assert read_fields(b'{"mOdEl": "m"}', "", WANTED) == {"mOdEl": b'"m"'}


@pytest.mark.parametrize(("data", "fields"), [(b'{"a": 1}', {}), (b"[1]", None), (b"\xff", None), (b'{"a', None)])
def test_a_body_without_wanted_fields_differs_from_one_that_cannot_be_read(data, fields):
    assert read_fields(data, "", WANTED) == fields


def test_ollama_sees_the_start_of_long_tools():
    data = json.dumps({"tools": ["x" * MIB]}).encode()
    assert read_fields(data, "", KINDS["ollama"].body_fields) == {"tools": b'["'.ljust(SHORT_FIELD_BYTES, b"x")}


def test_comfyui_sees_the_whole_of_a_large_workflow():
    workflow = {str(number): {"inputs": {"text": "x" * 1000}} for number in range(1100)}
    fields = read_fields(json.dumps({"prompt": workflow}).encode(), "", KINDS["comfyui"].body_fields)
    assert Call("POST", "/prompt", {}, fields).field("prompt", dict) == workflow


def test_keys_that_are_not_wanted_take_no_memory():
    data = b'{%s"model": "m"}' % other_keys(300_000)
    tracemalloc.start()
    try:
        fields = read_fields(data, "", WANTED)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert fields == {"model": b'"m"'}
    assert peak_bytes < MIB
