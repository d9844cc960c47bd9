"""`python -m tests.softgpu` gives a person a shell in which vrammon finds the real servers."""

import re
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.product import REPOSITORY, http
from tests.support.waiting import free_port, program


def test_setup_finds_both_servers_and_a_signal_removes_everything():
    for name in ("ollama", "llama-server", "gcc"):
        program(name)
    ollama = f"http://127.0.0.1:{free_port()}"
    argv = [sys.executable, "-m", "tests.softgpu", "--mib", "1024", "--ollama-port", ollama.rpartition(":")[2]]
    with subprocess.Popen(argv, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True) as tool:
        try:
            said = read_until(tool.stdout, "Ctrl-C")
            shell = re.search(r"\S+/shell", said)[0]
            proposed = subprocess.run([shell, "-c", "vrammon setup --print"], capture_output=True, text=True)
            training = subprocess.run([shell, "-c", "train --gib 2"], capture_output=True, text=True)
        finally:
            tool.terminate()

    found = {server["kind"]: server["url"] for server in yaml.safe_load(proposed.stdout)["servers"]}
    assert found == {"ollama": ollama, "llama.cpp": re.search(r"llama.cpp: (\S+)", said)[1]}
    assert training.stderr == "train: out of GPU memory\n"
    assert tool.returncode == 0
    assert not Path(shell).parent.exists()
    assert http(ollama)[0] is None


def read_until(stream, last_words):
    said = ""
    while last_words not in said:
        line = stream.readline()
        assert line, said
        said += line
    return said
