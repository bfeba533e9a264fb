"""Prints for people and for programs. Data goes to stdout, and everything else to stderr."""

import json
import logging
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated

import pydantic_core
import typer

from volery.text import printable

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_BEYOND_PLAIN_ASCII = re.compile(r"[^\x00-\x7e]")


def say(message: str) -> None:
    """Print a message for the user on stderr."""
    print(f"volery: {printable(message)}", file=sys.stderr, flush=True)


class NoticeHandler(logging.Handler):
    """Prints each of the client's warnings once."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            say(message)


def print_json(value: object, indent: int | None = 2) -> None:
    """Print JSON, escaping all unprintable characters. JSON itself escapes only the first 32."""

    def escaped(found: re.Match[str]) -> str:
        return found[0] if is_utf8 and found[0].isprintable() else json.dumps(found[0]).strip('"')

    is_utf8 = (sys.stdout.encoding or "utf-8").lower() == "utf-8"
    text = pydantic_core.to_json(value, indent=indent).decode()
    print(_BEYOND_PLAIN_ASCII.sub(escaped, text), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns that are never wrapped or cut, so that grep and awk work on them."""
    table = [[printable(str(cell)) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(_width, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (
            cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)
        )
        print("  ".join(cells).rstrip())


def format_time(at: float) -> str:
    """Format Unix seconds as a local date and time."""
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S}"


def _width(text: str) -> int:
    """Return how many terminal columns the text takes."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)
