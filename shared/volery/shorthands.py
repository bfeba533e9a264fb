"""Spells out the forms of `env`, `image` and `require` that only clients take, for `JobSpec`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from volery.conditions import Condition
from volery.errors import VoleryError
from volery.messages.image_names import LAYOUT


def spelled_out(fields: Mapping[str, Any], base: Path | None) -> dict[str, Any]:
    """Return the fields with `env_file` read, and with lists of `env` and `require` as mappings."""
    fields = dict(fields)
    if _are_words(env := fields.get("env")):
        fields["env"] = _variables(_listed("env", env))
    if (files := fields.pop("env_file", None)) and isinstance(fields.get("env", {}), Mapping):
        from volery.files.env_files import read_variables

        found: dict[str, str] = {}
        for path in _listed("env_file", files):
            found |= read_variables(Path(base or ".", path))
        fields["env"] = found | dict(fields.get("env", {}))
    if isinstance(image := fields.get("image"), str) and image.startswith(LAYOUT):
        directory, colon, tag = image.removeprefix(LAYOUT).partition(":")
        fields["image"] = f"{LAYOUT}{os.path.abspath(Path(base or '.', directory))}{colon}{tag}"
    if _are_words(require := fields.get("require")):
        fields["require"], conditions = _labels_and_conditions(_listed("require", require))
        if conditions:
            fields["conditions"] = [
                *_listed("conditions", fields.get("conditions", [])),
                *conditions,
            ]
    return fields


def _are_words(given: object) -> bool:
    return isinstance(given, str | list | tuple)


def _listed(field: str, given: Any) -> list[str]:
    words = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(word, str | os.PathLike) for word in words):
        raise VoleryError("invalid", f"{field}: expected text, or a list of texts")
    return [os.fspath(word) for word in words]


def _variables(words: list[str]) -> dict[str, str]:
    """Return the variables of `K=V` words. A bare name takes this process's value."""
    found: dict[str, str] = {}
    for name, equals, value in (word.partition("=") for word in words):
        if not (equals or name in os.environ):
            remedy = "export it, or give NAME=VALUE"
            raise VoleryError("invalid", f"env: {name!r:.64} is not set here; {remedy}")
        _set_once("env", found, name, value if equals else os.environ[name])
    return found


def _labels_and_conditions(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Split conditions into plain labels, which must match exactly, and the others."""
    labels: dict[str, str] = {}
    conditions = []
    for word in words:
        try:
            condition = Condition.parse(word)
        except ValueError as error:
            raise VoleryError("invalid", f"require: {error}") from None
        if condition.relation == "=" and len(condition.alternatives) == 1:
            _set_once("require", labels, condition.label, condition.text)
        else:
            conditions.append(str(condition))
    return labels, conditions


def _set_once(field: str, found: dict[str, str], name: str, value: str) -> None:
    if found.setdefault(name, value) != value:
        raise VoleryError("invalid", f"{field}: {name} is given two values, and can have one")
