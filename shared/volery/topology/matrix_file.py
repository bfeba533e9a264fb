"""Reads a matrix of round trips as people save it, and writes one that reads back the same."""

import csv
import itertools
import re
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from volery import limits
from volery.errors import VoleryError
from volery.topology import matrix_cells
from volery.topology.matrix_cells import is_gap, is_name
from volery.topology.measurements import UNKNOWN, UNREACHABLE, Floats
from volery.topology.snapshot import Topology
from volery.units import Size

_DELIMITERS = "\t;|,"
_LINES_SAMPLED = 20
_SPREADSHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]")


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Refusal(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def read(path: Path, unit: str = "us") -> Topology:
    """An empty cell is a gap, and so is a zero between two hosts. The other direction fills it."""
    try:
        if path.stat().st_size > limits.MATRIX_BYTES:
            raise VoleryError("too_large", f"{path} is over {Size(limits.MATRIX_BYTES)}")
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise VoleryError("invalid", f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise VoleryError("invalid", f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    try:
        delimiter = _delimiter(lines)
        hosts, rows = _take_names(_table(lines, delimiter))
        return Topology.from_matrix(_numbers(rows, unit, delimiter), hosts)
    except _Refusal as refusal:
        raise VoleryError("invalid", f"{path}, {refusal}") from None


def write(topology: Topology, to: TextIO, unit: str = "us") -> None:
    """As CSV with names. Estimates are written like measurements, and unknowns are left empty."""
    scale = matrix_cells.MICROSECONDS_IN[unit]
    words = {float(UNKNOWN): "", float(UNREACHABLE): matrix_cells.UNREACHABLE}
    writer = csv.writer(to, lineterminator="\n")
    writer.writerow(["host", *topology.hosts])
    for host, row in zip(topology.hosts, topology._table.matrix, strict=True):
        cells = (words[rtt] if rtt in words else f"{rtt / scale:.7g}" for rtt in row.tolist())
        writer.writerow([host, *cells])


def _delimiter(lines: list[str]) -> str:
    """The first that most lines have. Commas come last, as they may be decimal marks."""
    content = (line.strip(" ") for line in lines if line.strip() and not _is_comment(line))
    sample = list(itertools.islice(content, _LINES_SAMPLED))
    for delimiter in _DELIMITERS:
        if sum(delimiter in line for line in sample) * 2 > len(sample):
            return delimiter
    return next((mark for mark in _DELIMITERS for line in sample[-1:] if mark in line), " ")


def _is_comment(line: str) -> bool:
    return line.startswith("#") and not _SPREADSHEET_ERROR.match(line)


def _table(lines: list[str], delimiter: str) -> list[_Row]:
    """The cells, without comments, titles, empty rows and empty margins."""
    rows = []
    for number, line in enumerate(lines, start=1):
        text = " ".join(line.split()) if delimiter == " " else line
        try:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error as error:
            raise _Refusal(number, str(error)) from None
        if any(cell.strip() for cell in cells) and not _is_comment(line):
            rows.append(_Row(number, [sys.intern(cell.strip()) for cell in cells]))
        if len(rows) > limits.TOPOLOGY_NODES + 1:
            raise _Refusal(number, f"a matrix may have at most {limits.TOPOLOGY_NODES} hosts")
    while len(rows) > 2 and _is_title(rows[0], rows[1]):
        del rows[0]
    if not rows:
        raise _Refusal(1, "the file holds no matrix")
    filled = [column for row in rows for column in _filled_span(row)]
    return [_Row(line, cells[min(filled) : max(filled) + 1]) for line, cells in rows]


def _is_title(row: _Row, following: _Row) -> bool:
    """A lone text, unless it names the empty first row of a triangle."""
    first, last = _filled_span(row)
    starts_a_triangle = _filled_span(following) == (0, 1) and _is_named_row(following)
    return first == last and is_name(row.cells[first]) and not starts_a_triangle


def _is_named_row(row: _Row) -> bool:
    return is_name(row.cells[0]) and not is_name(row.cells[1]) and row.cells[1] != "0"


def _filled_span(row: _Row) -> tuple[int, int]:
    columns = range(len(row.cells))
    return next(c for c in columns if row.cells[c]), next(c for c in columns[::-1] if row.cells[c])


def _take_names(rows: list[_Row]) -> tuple[list[str] | None, list[_Row]]:
    """Split off the names above and beside the numbers, and put rows in the columns' order."""
    numbered = _has_numbers_for_names(rows)
    header = rows[0] if numbered or _is_header(rows[0]) else None
    if header and not (rows := rows[1:]):
        raise _Refusal(header.line, "there are names, but no rows of numbers below them")
    beside = None
    if numbered or _mostly_names([row.cells[0] for row in rows]):
        beside = _distinct([(row.line, row.cells[0]) for row in rows])
        rows = [_Row(line, cells[1:]) for line, cells in rows]
    if header is None:
        return beside, _squared(rows, None)
    has_corner = beside and (header.cells[0] not in beside or header.cells[0] in header.cells[1:])
    above = _distinct([(header.line, name) for name in header.cells[bool(has_corner) :]])
    if beside is None:
        return above, _squared(rows, len(above))
    by_name, columns = dict(zip(beside, rows, strict=True)), set(above)
    for name, row in by_name.items():
        if name not in columns:
            raise _Refusal(row.line, f"no column is named {name!r}, as this row is")
    if missing := [name for name in above if name not in by_name]:
        raise _Refusal(header.line, f"no row is named {missing[0]!r}, as a column is")
    return above, _squared([by_name[name] for name in above], len(above))


def _is_header(row: _Row) -> bool:
    return (not row.cells[0] or is_name(row.cells[0])) and _mostly_names(row.cells[1:])


def _mostly_names(cells: list[str]) -> bool:
    return sum(map(is_name, cells)) * 2 > len(cells)


def _has_numbers_for_names(rows: list[_Row]) -> bool:
    """A symmetric matrix's first row is its first column too, so the corner has to tell."""
    corner, *above = rows[0].cells
    if not above or sorted(above) != sorted(row.cells[0] for row in rows[1:]):
        return False
    if corner or not all(name.isdigit() for name in above):
        return is_name(corner) and not re.search(r"\d", corner)
    if above == [str(number) for number in range(len(above))]:
        return True
    if all(is_gap(cell) for at, row in enumerate(rows) for cell in row.cells[at : at + 1]):
        return False
    cause = "these could be hosts or distances; write `host` or 0 in the empty first cell"
    raise _Refusal(rows[0].line, cause)


def _distinct(names: list[tuple[int, str]]) -> list[str]:
    seen: dict[str, int] = {}
    for line, name in names:
        if not name or name in seen:
            raise _Refusal(line, f"the host {name!r} is named twice" if name else "a name is empty")
        seen[name] = line
    return list(seen)


def _squared(rows: list[_Row], named: int | None) -> list[_Row]:
    """Check the shape, and pad a lower triangle with gaps."""
    widths = [len(row.cells) for row in rows]
    is_triangle = len(rows) > 1 and widths in (
        list(range(len(rows))),
        list(range(1, len(rows) + 1)),
    )
    size = named or (len(rows) if is_triangle else Counter(widths).most_common(1)[0][0])
    for row in rows:
        if any(row.cells[size:]) or (len(row.cells) < size and not is_triangle):
            raise _Refusal(row.line, f"expected {size} values, found {len(row.cells)}")
    if len(rows) != size:
        line = rows[min(size, len(rows) - 1)].line
        raise _Refusal(line, f"{size} columns of values need {size} rows, not {len(rows)}")
    return [_Row(line, (cells + [""] * size)[:size]) for line, cells in rows]


def _numbers(rows: list[_Row], unit: str, delimiter: str) -> Floats:
    spellings = set[str]().union(*(row.cells for row in rows))
    mark = matrix_cells.decimal_mark(spellings, delimiter)
    values: dict[str, float] = {}
    matrix = np.empty((len(rows), len(rows)), np.float32)
    for host, (line, cells) in enumerate(rows):
        for column, cell in enumerate(cells, start=1):
            try:
                if cell not in values:
                    values[cell] = matrix_cells.microseconds(cell, unit, mark)
            except ValueError as error:
                raise _Refusal(line, f"value {column}, {cell[:40]!r}, {error}") from None
        matrix[host] = [values[cell] for cell in cells]
    # Such a triangle has lost its empty row and column, so every value would be off by one host.
    one_sided = np.isnan(matrix[0, 1:]).all() or np.isnan(matrix[1:, 0]).all()
    if one_sided and (matrix.diagonal() > 0).all():
        raise _Refusal(rows[0].line, "a triangle needs its diagonal of zeros")
    matrix[matrix == 0] = np.nan
    return matrix
