"""All that is public, as JSON Schemas of what Volery takes and of what it gives."""

import dataclasses
import enum
import inspect
import re

import typer.main
from pydantic import BaseModel

import volery
from scripts.reference import bus_schema, job_file
from tests.support.paths import ROOT
from volery.files.fetching import Fetched
from volery.messages.directory import Identity
from volery.messages.protocol import Gang
from volery.messages.topology import Closest
from volery_services.cli.hosting.settings import Settings
from volery_services.cli.main import app

RETURNED = (Closest, Fetched, Gang, Identity)
"""Classes that are not exported, but that exported functions return."""


def surface():
    bus, file = bus_schema.schema(), job_file.schema()
    takes = {f"verb {verb}": request for verb, request in bus["requests"].items()}
    takes |= dict(_commands(typer.main.get_command(app), "volery"))
    takes |= {"job file": file, "settings": _settings()}
    gives = {f"verb {verb}": reply for verb, reply in bus["replies"].items()}
    gives |= {"error": bus["error"], **bus["events"], "variables": _having(_variables())}
    for name, exported in _exports():
        if inspect.isclass(exported):
            gives[name] = _having(_attributes(exported))
        takes |= dict(_calls(name, exported))
    models = bus["$defs"] | file.pop("$defs")
    return _bare({"takes": takes, "gives": gives, "$defs": models})


def _commands(command, path):
    fields, required, places = {}, [], []
    for parameter in command.params:
        is_argument = parameter.param_type_name == "argument"
        names = [f"#{len(places)}"] if is_argument else parameter.opts + parameter.secondary_opts
        places += names * is_argument
        names += [f"${parameter.envvar}"] * bool(parameter.envvar)
        takes_many = parameter.multiple or parameter.nargs == -1
        kind = "flag" if getattr(parameter, "is_flag", False) else "value"
        fields |= {name: {"type": [kind, *["several"] * takes_many]} for name in names}
        required += names[:1] * parameter.required
    yield path, {"type": "object", "properties": fields, "required": required}
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{path} {name}")


def _settings():
    return {"type": "object", "properties": {name: {} for name in Settings.model_fields}}


def _variables():
    """Return the variables that the manual promises to a task. Other tests check their values."""
    pages = "".join((ROOT / "docs" / page).read_text() for page in ("jobs.md", "gangs.md"))
    return set(re.findall(r"\bVOLERY_[A-Z_]*[A-Z]\b", pages))


def _exports():
    for module in (volery, volery.group, volery.task):
        for name in module.__all__:
            if not inspect.ismodule(exported := getattr(module, name)):
                yield f"{module.__name__}.{name}", exported
    yield from ((returned.__name__, returned) for returned in RETURNED)


def _attributes(kind):
    names = {name for base in _own_bases(kind) for name in vars(base)}
    names |= {name for base in _own_bases(kind) for name in inspect.get_annotations(base)}
    return {name for name in names if not name.startswith(("_", "model_"))}


def _calls(name, exported):
    is_data = inspect.isclass(exported) and (
        issubclass(exported, BaseModel | enum.Enum) or exported in RETURNED
    )
    is_made_by_users = "__init__" in vars(exported) or dataclasses.is_dataclass(exported)
    if inspect.isfunction(exported) or (is_made_by_users and not is_data):
        yield name, _signature(exported)
    for method in sorted(_attributes(exported)) if inspect.isclass(exported) else ():
        if inspect.isroutine(found := getattr(exported, method, None)) and callable(found):
            yield f"{name}.{method}", _signature(found)


def _signature(function):
    """Describe the parameters, each keyed by its name, its position, or both."""
    fields, required = {}, []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        names = {
            parameter.POSITIONAL_ONLY: [f"#{place}"],
            parameter.POSITIONAL_OR_KEYWORD: [parameter.name, f"#{place} {parameter.name}"],
            parameter.KEYWORD_ONLY: [parameter.name],
            parameter.VAR_POSITIONAL: ["*"],
            parameter.VAR_KEYWORD: ["**"],
        }[parameter.kind]
        is_plain = isinstance(parameter.default, str | int | float)
        fields |= dict.fromkeys(names, {"default": parameter.default} if is_plain else {})
        required += names[:1] * (parameter.default is parameter.empty and "*" not in names[0])
    return {"type": "object", "properties": fields, "required": required}


def _own_bases(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("volery")]


def _having(names):
    return {
        "type": "object",
        "properties": {n: {} for n in sorted(names)},
        "required": sorted(names),
    }


def _bare(schema):
    """Return the schema without its descriptions and titles."""
    if isinstance(schema, dict):
        kept = (key for key in schema if key not in ("description", "title", "$schema"))
        return {key: schema[key] and _bare(schema[key]) for key in kept}
    return [_bare(part) for part in schema] if isinstance(schema, list) else schema
