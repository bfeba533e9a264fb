"""Lists the changes between two public surfaces that would break an existing program."""

import math

LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems")
UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
PARTS = ("items", "additionalProperties", "propertyNames")


def breaks(old, new):
    found = []
    for side in ("takes", "gives"):
        comparison = Comparison(old["$defs"], new["$defs"], is_taken=side == "takes")
        for name, was in old[side].items():
            if name in new[side]:
                found += comparison.of(name, was, new[side][name])
            else:
                found.append(f"{name}: it is gone")
    return found


class Comparison:
    """Inputs (`is_taken`) may only accept more. Outputs may only narrow, or gain fields."""

    def __init__(self, old_models, new_models, is_taken):
        self.old_models, self.new_models, self.is_taken = old_models, new_models, is_taken

    def of(self, path, old, new):
        if self.is_taken and "default" in old and old["default"] != new.get("default"):
            yield f"{path}: its default has changed"
        olds, news = list(_forms(old, self.old_models)), list(_forms(new, self.new_models))
        if self.is_taken:
            trials = ([list(self._alike(path, was, now)) for now in news] for was in olds)
        else:
            trials = ([list(self._alike(path, was, now)) for was in olds] for now in news)
        for outcomes in trials:
            yield from min(outcomes, key=_remoteness)

    def _alike(self, path, old, new):
        narrow, wide = (old, new) if self.is_taken else (new, old)
        if wide.get("type") not in (None, narrow.get("type")) and not _is_whole(narrow, wide):
            yield f"{path}: its type has changed"
            return
        if "enum" in wide and not set(narrow.get("enum", [None])) <= set(wide["enum"]):
            yield f"{path}: its choices have changed"
        if self.is_taken:
            yield from (f"{path}: its {bound} is tighter" for bound in _tightened(old, new))
        for name in sorted(set(wide.get("required", ())) - set(narrow.get("required", ()))):
            if self.is_taken or name in new.get("properties", {}):
                yield f"{path}.{name}: it is {'now required' if self.is_taken else 'optional now'}"
        yield from self._inside(path, old, new)

    def _inside(self, path, old, new):
        for name, was in old.get("properties", {}).items():
            if name in new.get("properties", {}):
                yield from self.of(f"{path}.{name}", was, new["properties"][name])
            else:
                yield f"{path}.{name}: it is gone"
        for part in PARTS:
            if isinstance(old.get(part), dict) and isinstance(new.get(part), dict):
                yield from self.of(f"{path}[]", old[part], new[part])
        places = old.get("prefixItems", []), new.get("prefixItems", [])
        if len(places[0]) != len(places[1]):
            yield f"{path}: its length has changed"
        for was, now in zip(*places, strict=False):
            yield from self.of(f"{path}[]", was, now)


def _forms(schema, models):
    """Yield the schema's alternatives, each with at most one type."""
    if "$ref" in schema:
        yield from _forms(models[schema["$ref"].rpartition("/")[2]], models)
    elif "anyOf" in schema:
        yield from (form for option in schema["anyOf"] for form in _forms(option, models))
    elif isinstance(schema.get("type"), list):
        yield from (schema | {"type": kind} for kind in schema["type"])
    else:
        yield schema


def _remoteness(complaints):
    """Rank the alternatives, so that the one of the same type, or the most alike, is reported."""
    return min((-c.count(".") for c in complaints if "its type" in c), default=-99), len(complaints)


def _is_whole(narrow, wide):
    return (narrow.get("type"), wide["type"]) == ("integer", "number")


def _tightened(old, new):
    yield from (b for b in LOWER if new.get(b, -math.inf) > old.get(b, -math.inf))
    yield from (b for b in UPPER if new.get(b, math.inf) < old.get(b, math.inf))
    yield from (b for b in ("pattern", "const") if new.get(b) not in (None, old.get(b)))
