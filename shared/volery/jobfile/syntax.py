"""Parses YAML or JSON into a tree whose scalars are all strings.

Each field converts its own value later. YAML's own rules would turn `1:00:00` into 3600, `3.10`
into 3.1, and `no` into false.
"""

import json
from collections.abc import Iterable
from typing import Any, TypeAlias

import yaml

from volery import limits

Tree: TypeAlias = "str | list[Tree] | dict[str, Tree] | None"

_NULLS = ("", "~", "null")
_CHARACTERS_PER_NODE = 16
_TOO_DEEP = "lists and mappings are nested too deeply"


def from_json(text: str) -> Tree:
    try:
        parsed = json.loads(text, object_pairs_hook=_unique_keys, parse_int=str, parse_float=str)
        return _as_text(parsed, depth=0)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def from_yaml(text: str) -> Tree:
    try:
        documents = yaml.load_all(text, _Loader)
        first: Tree = next(documents, None)
        if any(documents):
            raise ValueError("the file has several YAML documents; put all the jobs in one")
        return first
    except yaml.MarkedYAMLError as error:
        raise _error_at(error.problem_mark, _explain(error, text)) from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise ValueError(f"line {line}: {error.reason}; the file must be UTF-8 text") from None


class _Loader(yaml.composer.Composer, yaml.CBaseLoader):
    """Adds a job file's limits, nulls and `<<` to PyYAML's loader of plain strings.

    It uses the Python composer, because the C one has no hook through which to check limits.
    """

    def __init__(self, text: str) -> None:
        yaml.CBaseLoader.__init__(self, text)
        yaml.composer.Composer.__init__(self)
        self._depth = self._characters = 0
        self._anchor_sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Compose a node, if it has no tag and keeps the depth and the expanded size in bounds."""
        event: Any = self.peek_event()
        before, mark, anchor = self._characters, event.start_mark, event.anchor
        if self._depth > limits.JOB_FILE_DEPTH:
            raise _error_at(mark, _TOO_DEEP)
        if getattr(event, "tag", None) not in (None, self.DEFAULT_SCALAR_TAG):
            raise _error_at(mark, "a job file has no tags; quote text that begins with !")
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(anchor, None)  # YAML lets an anchor be redefined, but PyYAML does not.
            self._characters += _CHARACTERS_PER_NODE + len(getattr(event, "value", ""))
        elif size := self._anchor_sizes.get(self.anchors.get(anchor)):
            self._characters += size
        else:  # The anchor is unknown, or the alias is inside the anchor's own node.
            raise _error_at(mark, f"*{anchor} names no anchor; quote text that has a *")
        if self._characters > limits.JOB_FILE_CHARACTERS:
            raise _error_at(mark, "with its aliases spelled out, it is too large")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if anchor:
            self._anchor_sizes[node] = self._characters - before
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Tree]:
        """Build a mapping, rejecting repeated keys. Its own keys override those from `<<`."""
        own: dict[str, Any] = {}
        merged: dict[str, Tree] = {}
        for key_node, value in node.value:
            mark = key_node.start_mark
            if not isinstance(key := self.construct_object(key_node), str):
                raise _error_at(mark, "a key must be text; quote text that has braces")
            if key in own:
                raise _error_at(mark, f"{key!r:.64} is given twice")
            is_null = value.value in _NULLS and not value.style
            own[key] = tree = None if is_null else self.construct_object(value)
            if key == "<<":  # Of several merged mappings, the first wins.
                for source in reversed(tree) if isinstance(tree, list) else [tree]:
                    if not isinstance(source, dict):
                        raise _error_at(mark, "<< takes mappings")
                    merged |= source
        own.pop("<<", None)
        return merged | own


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    at = error.problem_mark.index if error.problem_mark else 0
    if text.startswith("\t", at):
        return "YAML is indented with spaces, not tabs"
    if "{}" in text[max(at - 2, 0) : at + 2]:
        return "in [ ], put quotes around text that has {}"
    return " ".join(filter(None, (error.problem, error.context)))


def _error_at(mark: Any, cause: str) -> ValueError:
    return ValueError(f"line {mark.line + 1}, column {mark.column + 1}: {cause}")


def _unique_keys(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    mapping: dict[str, object] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r:.64} is given twice")
        mapping[key] = value
    return mapping


def _as_text(value: object, depth: int) -> Tree:
    if depth > limits.JOB_FILE_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, list):
        return [_as_text(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {key: _as_text(item, depth + 1) for key, item in value.items()}
    return value if value is None or isinstance(value, str) else json.dumps(value)
