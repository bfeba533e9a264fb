"""Renders docs/limits.md from the constants, docstrings and headings of `volery.limits`."""

import inspect
import re

from scripts.reference import docstrings
from volery import limits
from volery.units import Size, format_seconds

_INTRODUCTION = """\
# Limits

<!-- Made by `make reference` from shared/volery/limits.py. -->

Input that exceeds one of these is refused before it is expanded or uploaded, with `invalid`,
`too_large` or `rate_limited`. Admins can also set [limits for users](users.md#limits) and
[quotas for files](retention.md)."""


def page() -> str:
    meanings, lines = docstrings.under_names(limits), [_INTRODUCTION]
    for heading, name in re.findall(r"^(?:# (.+)|(\w+) =)", inspect.getsource(limits), re.M):
        if heading:
            lines += ["", f"## {heading}", "", "| At most | Of |", "| --: | --- |"]
        elif name not in ("KIB", "MIB", "GIB"):
            lines.append(f"| {_format_limit(name, getattr(limits, name))} | {meanings[name]} |")
    return "\n".join(lines) + "\n"


def _format_limit(name: str, value: float) -> str:
    if name.endswith("_BYTES"):
        return str(Size(value))
    if name.endswith("_CHARACTERS"):
        return f"{value:,} characters"
    if name.endswith("_US"):
        return f"{value / 1e6:g} s"
    if name.endswith("_S") and not name.endswith("_PER_S"):
        return format_seconds(value) if value < 86_400 else f"{value // 86_400:,} days"
    return f"{value:,}" if value < 1 << 40 else f"2^{int(value).bit_length() - 1}"
