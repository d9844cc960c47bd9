"""YAML into plain lists, mappings and strings, within limits.

Scalars stay text, because YAML 1.1 would read 0000:03:00.0 as the number 180.0 and `off` as false.
"""

from typing import Any

import yaml

MAX_BYTES = 128 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000  # after aliases are expanded
NULLS = ("", "~", "null", "Null", "NULL")


class _Loader(yaml.BaseLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(f"line {self.line + 1}: nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Expander:
    def __init__(self) -> None:
        self._values = 0

    def expand(self, node: yaml.Node, path: tuple[str, ...]) -> object:
        self._values += 1
        if self._values > MAX_VALUES or len(path) > MAX_DEPTH:
            raise ValueError(f"expands to more than {MAX_VALUES} values or {MAX_DEPTH} levels; check its aliases")
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.expand(item, (*path, str(index))) for index, item in enumerate(node.value)]
        return self._mapping(node, path)

    def _mapping(self, node: yaml.Node, path: tuple[str, ...]) -> dict[str, object]:
        own: dict[str, object] = {}
        for key, value in node.value:
            line = f"line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"{line}: a key must be a plain word")
            if key.value in own:
                raise ValueError(f"{line}: {'.'.join((*path, key.value))} is given twice; keep one")
            own[key.value] = self.expand(value, (*path, key.value))
        merged = own.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise ValueError(f"line {node.start_mark.line + 1}: << must name a mapping")
            own = base | own
        return own


def read_document(data: bytes) -> object:
    if len(data) > MAX_BYTES:
        raise ValueError(f"is larger than {MAX_BYTES // 1024} KiB")
    try:
        node = yaml.compose(data, _Loader)
    except yaml.MarkedYAMLError as error:
        raise ValueError(_syntax_error(error, data)) from None
    except yaml.YAMLError as error:
        raise ValueError(f"is not UTF-8 text ({str(error).splitlines()[0]}); save it as UTF-8") from None
    return None if node is None else _Expander().expand(node, ())


def _syntax_error(error: yaml.MarkedYAMLError, data: bytes) -> str:
    # PyYAML's own text quotes the line, which may hold a secret.
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    for number, text in enumerate(data.splitlines()[:line], 1):
        if "\N{NO-BREAK SPACE}".encode() in text.partition(b"#")[0]:
            return f"line {number}: it has a no-break space, as text copied from a web page may; use a plain space"
    problem = error.problem or "syntax error"
    if error.context_mark and error.context_mark.line + 1 != line:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    if "'\\t'" in problem:
        return f"line {line}: YAML does not allow a tab here; use spaces"
    return f"line {line}: {problem}; check the indentation, and put quotes around values with * [ {{ or ': '"
