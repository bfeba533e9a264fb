"""Reading flags' values, with errors that name the flag."""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Annotated

import typer

from volery.errors import VoleryError

Job = Annotated[int, typer.Argument(metavar="ID", min=1)]
Jobs = Annotated[list[int], typer.Argument(metavar="ID...", min=1)]


def pairs(flag: str, given: list[str] | None) -> dict[str, str]:
    for text in given or ():
        if "=" not in text:
            raise VoleryError("invalid", f"{flag}: expected NAME=VALUE, not {text!r}")
    return dict(text.split("=", 1) for text in given or ())


@contextlib.contextmanager
def named_as_flags(fields: Collection[str]) -> Iterator[None]:
    """In a refusal, spell these fields as the flags that they came from."""

    def as_flag(match: re.Match[str]) -> str:
        return "--" + match[0].replace("_", "-") if match[0] in fields else match[0]

    try:
        yield
    except VoleryError as error:
        field = r"(?:^|(?<=; ))\w+(?=[:.])|(?<=combined with )\w+|(?<=needs )\w+(?= too)"
        raise VoleryError(error.code, re.sub(field, as_flag, error.message)) from None
