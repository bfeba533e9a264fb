"""YAML and JSON as a tree of text. Pure.

Each field knows best what its value means. Left to YAML, `1:00:00` would be 3600, `3.10` would be
3.1, and `no` would be false.
"""

import json
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import yaml

from volery import limits

Tree: TypeAlias = "str | list[Tree] | dict[str, Tree] | None"

_NOTHING = ("", "~", "null")


def from_json(text: str) -> Tree:
    try:
        parsed = json.loads(text, object_pairs_hook=_mapping, parse_int=str, parse_float=str)
        return _as_text(parsed, depth=0)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def from_yaml(text: str) -> Tree:
    try:
        return _Builder(yaml.parse(text, yaml.CSafeLoader)).document()
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"{_place(error.problem_mark)}: {_cause(error, text)}") from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise ValueError(f"line {line}: {error.reason}") from None


class _Builder:
    """Builds the tree from the parser's events, so that it can stop as soon as a bound is past."""

    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Tree, int]] = {}
        self._characters = 0

    def document(self) -> Tree:
        starts = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        trees = (self._tree(start, depth=0) for start in starts)
        first = next(trees, None)
        if any(trees):
            raise ValueError("it holds several YAML documents; put all the jobs in one")
        return first

    def _tree(self, event: yaml.NodeEvent, depth: int) -> Tree:
        if depth > limits.JOB_FILE_DEPTH:
            raise _refusal(event, "it is nested too deeply")
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise _refusal(event, "a job file has no tags; quote text that begins with !")
        before = self._characters
        tree: Tree
        match event:
            case yaml.AliasEvent(anchor=anchor):
                if anchor not in self._anchors:
                    raise _refusal(event, f"*{anchor} names no anchor; quote text that has a *")
                tree, characters = self._anchors[anchor]
                self._count(event, characters)
                return tree
            case yaml.ScalarEvent(value=text):
                tree = text
                self._count(event, len(text))
            case yaml.SequenceStartEvent():
                tree = [self._tree(item, depth + 1) for item in self._inside()]
            case _:
                tree = self._mapping(depth + 1)
        self._count(event, 16)
        if event.anchor:
            self._anchors[event.anchor] = (tree, self._characters - before)
        return tree

    def _mapping(self, depth: int) -> dict[str, Tree]:
        own: dict[str, Tree] = {}
        for event in (inside := self._inside()):
            if not isinstance(key := self._tree(event, depth), str):
                raise _refusal(event, "a key must be text; quote text that has braces")
            if key in own:
                raise _refusal(event, f"{key!r:.64} is given twice")
            value = next(inside)
            own[key] = self._tree(value, depth)
            if isinstance(value, yaml.ScalarEvent) and not value.style and value.value in _NOTHING:
                own[key] = None
            if key == "<<":
                own[key] = _merged(own[key], event)
        merged = own.pop("<<", None)
        return merged | own if isinstance(merged, dict) else own

    def _inside(self) -> Iterator[yaml.NodeEvent]:
        """The events that begin each item of the present list or mapping."""
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield event

    def _count(self, event: yaml.Event, characters: int) -> None:
        self._characters += characters
        if self._characters > limits.JOB_FILE_CHARACTERS:
            raise _refusal(event, "with its aliases spelled out, it is too large")


def _merged(sources: Tree, event: yaml.Event) -> dict[str, Tree]:
    """What YAML's `<<` brings in. Of several mappings, the first wins."""
    merged: dict[str, Tree] = {}
    for source in sources if isinstance(sources, list) else [sources]:
        if not isinstance(source, dict):
            raise _refusal(event, "<< takes mappings")
        merged = source | merged
    return merged


def _cause(error: yaml.MarkedYAMLError, text: str) -> str:
    at = error.problem_mark.index if error.problem_mark else 0
    if text.startswith("\t", at):
        return "YAML is indented with spaces, not tabs"
    if "{}" in text[max(at - 2, 0) : at + 2]:
        return "in [ ], put quotes around text that has {}"
    return " ".join(filter(None, (error.problem, error.context)))


def _refusal(event: yaml.Event, cause: str) -> ValueError:
    return ValueError(f"{_place(event.start_mark)}: {cause}")


def _place(mark: object) -> str:
    return f"line {mark.line + 1}, column {mark.column + 1}"  # type: ignore[attr-defined]


def _mapping(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    mapping: dict[str, object] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r:.64} is given twice")
        mapping[key] = value
    return mapping


def _as_text(value: object, depth: int) -> Tree:
    if depth > limits.JOB_FILE_DEPTH:
        raise ValueError("it is nested too deeply")
    if isinstance(value, list):
        return [_as_text(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {key: _as_text(item, depth + 1) for key, item in value.items()}
    return value if value is None or isinstance(value, str) else json.dumps(value)
