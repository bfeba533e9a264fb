"""Printing for people and for programs. Data goes to stdout, and all else to stderr."""

import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import pydantic_core
import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    print(f"volery: {printable(message)}", file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(pydantic_core.to_json(value, indent=2).decode())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped or cut, so that grep and awk work on them."""
    table = [[printable(str(cell)) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
