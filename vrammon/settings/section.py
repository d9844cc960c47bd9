"""Reads one mapping of the configuration, and names the key in every error."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from os.path import expanduser
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec

from vrammon.settings import units
from vrammon.values.text import printable

T = TypeVar("T")
D = TypeVar("D")
Word = TypeVar("Word", bound=str)
Shape = TypeVar("Shape", bound=msgspec.Struct)

BELONG_UNDER = {"dry_run": "eviction", "min_idle": "eviction", "warning": "thresholds", "critical": "thresholds"}


class ConfigError(ValueError):
    """The configuration is wrong. The message says where, and what would be right."""


def one_of(*choices: Word) -> Callable[[str], Word]:
    def parse(text: str) -> Word:
        for choice in choices:
            if text.strip().lower() == choice:
                return choice
        raise ValueError(f"{text!r} must be one of {', '.join(choices)}")

    return parse


def duration_between(low: str, high: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        seconds = units.duration(text)
        if not units.duration(low) <= seconds <= units.duration(high):
            raise ValueError(f"{text!r} is out of range; give {low} to {high}")
        return seconds

    return parse


def word(text: str) -> str:
    if not 0 < len(text.strip()) <= 200:
        raise ValueError("must be 1 to 200 characters long")
    return text.strip()


@cache
def _declared(shape: type[msgspec.Struct]) -> dict[str, Callable[[str], Any]]:
    """Each field is `Annotated[its type, the parser of its text]`."""
    return {field.encode_name: get_args(field.type)[1] for field in msgspec.structs.fields(shape)}


def keys_of(shape: type[msgspec.Struct]) -> tuple[str, ...]:
    return tuple(_declared(shape))


class Section:
    def __init__(self, value: object, path: str, keys: Sequence[str] | None, folder: Path) -> None:
        self.path, self._folder = path, folder
        if value is not None and not isinstance(value, Mapping):
            example = f", such as `{keys[0]}: ...`" if keys else ""
            raise self.error(None, f"must hold keys with values{example} (with a space after the colon)")
        self.values: Mapping[str, object] = value or {}
        if keys is not None:
            self.allow(keys)

    def allow(self, keys: Sequence[str]) -> None:
        for key in self.values:
            if key not in keys:
                from difflib import get_close_matches

                guess = "".join(f"did you mean {close}? " for close in get_close_matches(str(key), keys, 1))
                if not self.path and key in BELONG_UNDER:
                    guess = f"it belongs under `{BELONG_UNDER[str(key)]}:`; "
                name, colon, _ = str(key).partition(":")  # what follows may be a URL with a secret
                if "notify" in keys and not (guess or colon) and self.values[key] is None:
                    raise self.error(None, "has a word that is no key; put quotes around a URL that has a comma")
                guess = "put a space after the colon; " if colon else guess
                raise self.error(name, f"unknown key; {guess}the keys here are {', '.join(keys)}")

    def error(self, key: str | None, problem: str) -> ConfigError:
        return ConfigError(printable(f"{self._place(key) or 'the top level'}: {problem}"))

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, parse: Callable[[str], T], default: D) -> T | D:
        return self.parsed(key, self.values[key], parse) if self.has(key) else default

    def convert(self, shape: type[Shape]) -> Shape:
        """msgspec fills the record. Units are parsed first, because its own errors would not say what is right."""
        parsers = _declared(shape)
        given = {key: self.parsed(key, self.values[key], parsers[key]) for key in self.values if self.has(key)}
        return msgspec.convert(given, shape)

    def require(self, key: str, parse: Callable[[str], T], example: str) -> T:
        if not self.has(key):
            raise self.error(key, f"is missing; add `{key}: {example}`")
        return self.parsed(key, self.values[key], parse)

    def many(self, key: str, parse: Callable[[str], T]) -> tuple[T, ...]:
        """A list, or one value that stands for a list of one."""
        value = self.values.get(key)
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(self.parsed(key, item, parse) for item in items)

    def argv(self, key: str) -> tuple[str, ...]:
        value = self.values.get(key)
        if isinstance(value, str) and len(value.split()) > 1:
            raise self.error(key, "is run without a shell, so give a list, such as [systemctl, stop, my-server]")
        words = self.many(key, str)
        if self.has(key) and (not words or not words[0] or "\0" in "".join(words)):
            raise self.error(key, "must name a program, such as [/usr/local/bin/shed]")
        return (str(self._located(words[0])), *words[1:]) if words and "/" in words[0] else words

    def file(self, key: str) -> Path | None:
        text = self.get(key, str, None)
        if text is not None and not (text and text.isprintable()):
            raise self.error(key, "must be a path")
        return None if text is None else self._located(text)

    def section(self, key: str, keys: Sequence[str] | None) -> "Section":
        return Section(self.values.get(key), self._place(key), keys, self._folder)

    def sections(self, key: str, keys: Sequence[str], most: int) -> list["Section"]:
        items = self.values.get(key) or []
        if not isinstance(items, list | tuple):
            raise self.error(key, "must be a list; start each entry with `- `")
        if len(items) > most:
            raise self.error(key, f"has {len(items)} entries; the most is {most}")
        return [Section(item, f"{self._place(key)}[{index}]", keys, self._folder) for index, item in enumerate(items)]

    def parsed(self, key: str, value: object, parse: Callable[[str], T]) -> T:
        if not isinstance(value, str | int | float | Path):
            raise self.error(key, "must be a single value")
        try:
            return parse(str(value))
        except ValueError as error:
            raise self.error(key, str(error)) from None

    def _located(self, path: str) -> Path:
        """A relative path counts from the configuration's own folder, so every command finds the same file."""
        return self._folder / expanduser(path)

    def _place(self, key: str | None) -> str:
        return ".".join(str(part) for part in (self.path, key) if part)
