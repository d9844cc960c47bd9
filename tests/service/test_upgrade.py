"""A daemon whose files are replaced while it runs, as pipx and uv do it."""

import ast
import re
import shutil
import signal
import sys

from tests.support.product import REPOSITORY, http, quick
from tests.support.restarts import Chat
from tests.support.standins import Ollama
from tests.support.waiting import free_port
from vrammon.service.installation import REPLACED


def imports_in_functions(module):
    path = REPOSITORY / module.replace(".", "/")
    source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    functions = (
        node
        for node in ast.walk(ast.parse(source.read_text()))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    )
    for node in (node for function in functions for node in ast.walk(function)):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_a_daemon_that_has_started_has_nothing_left_to_import(product, card, standins):
    commands = {"kind": "command", "test": ["false"], "unload": ["true"], "url": f"http://127.0.0.1:{free_port()}"}
    servers = [standins.start(Ollama).entry(gate="127.0.0.1:0"), commands]
    daemon = product.start(quick(servers=servers), PYTHONPROFILEIMPORTTIME="1")
    loaded = set(re.findall(r"^import time:.*\| +(\S+)$", daemon.text, re.MULTILINE))
    own = {module for module in loaded if module.startswith("vrammon.") and not module.startswith("vrammon.cli")}
    assert "vrammon.gate.compression" in own
    late = {name for module in own for name in imports_in_functions(module)} - loaded
    assert {name for name in late if name.partition(".")[0] not in sys.stdlib_module_names} == set()


def test_without_its_files_it_goes_on_serving_and_a_reload_asks_for_a_restart(product, card, standins, folder):
    copy = shutil.copytree(REPOSITORY / "vrammon", folder / "installed/vrammon")
    ollama = standins.start(Ollama, card)
    ollama.offered |= {"chat": 6, "other": 6}
    daemon = product.start(quick(servers=[ollama.entry(gate="127.0.0.1:0")]), PYTHONPATH=str(copy.parent))
    gate = daemon.status()["servers"][0]["gate"]
    chat = Chat(ollama, gate)
    shutil.rmtree(copy)

    assert http(f"{gate}/api/generate", {"model": "other", "prompt": "a"})[0] == 200
    assert daemon.get("/page/app.js")[0] == 200
    daemon.process.send_signal(signal.SIGHUP)
    assert daemon.wait_for("reload refused; the old settings stay")["cause"] == REPLACED
    daemon.process.terminate()
    assert chat.finish().is_whole
    assert daemon.process.wait(30) == 0
