"""Reads a matrix of round trips in the forms that people save, and writes one as CSV.

The reader finds the delimiter, the table, the host names and the decimal mark, in that order.
"""

import csv
import itertools
import math
import re
import sys
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from volery import limits
from volery.errors import VoleryError
from volery.topology.measurements import UNKNOWN, UNREACHABLE, Floats
from volery.topology.snapshot import Topology, table_of
from volery.units import Size

_DELIMITERS = "\t;|,"
_LINES_SAMPLED = 20
_SPREADSHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]")

_MICROSECONDS_IN = {"us": 1.0, "µs": 1.0, "μs": 1.0, "ms": 1e3, "s": 1e6}

_UNKNOWN_CELLS = {"", "-", "\N{EN DASH}", "\N{EM DASH}", "?", "na", "n/a", "#n/a", "nan", "unknown"}
_UNREACHABLE_CELLS = {"unreachable", "inf", "infinity", "∞", "timeout"}
_SPACING = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))")
_QUANTITY = re.compile(r"([+-]?[.,]?\d[\d.,]*(?:e[+-]?\d+)?)\s*(us|µs|μs|ms|s)?")
_NUMBER_WITH = {
    mark: re.compile(
        rf"[+-]?(?:\d*|[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}}){{1,2}})(?:[{mark}]\d*)?(?:e[+-]?\d+)?"
    )
    for mark, grouping in (".,", ",.")
}


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _LineError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def read(path: Path, unit: str = "us") -> Topology:
    """Read a matrix file. A pair gets the larger of its two cells, and a zero is unknown."""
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
        hosts, rows = _take_names(_split_rows(lines, delimiter))
        return Topology.from_matrix(_numbers(rows, unit, delimiter), hosts)
    except _LineError as error:
        raise VoleryError("invalid", f"{path}, {error}") from None


def write(topology: Topology, to: TextIO, unit: str = "us") -> None:
    """Write CSV with host names. Estimates look like measurements, and unknown pairs are empty."""
    scale = _MICROSECONDS_IN[unit]
    words = {float(UNKNOWN): "", float(UNREACHABLE): "unreachable"}
    writer = csv.writer(to, lineterminator="\n")
    writer.writerow(["host", *topology.hosts])
    for host, row in zip(topology.hosts, table_of(topology).matrix, strict=True):
        cells = (words[rtt] if rtt in words else f"{rtt / scale:.7g}" for rtt in row.tolist())
        writer.writerow([host, *cells])


def _delimiter(lines: list[str]) -> str:
    """Return the delimiter that most lines have. Commas may be decimal marks, so come last."""
    content = (line.strip(" ") for line in lines if line.strip() and not _is_comment(line))
    sample = list(itertools.islice(content, _LINES_SAMPLED))
    for delimiter in _DELIMITERS:
        if sum(delimiter in line for line in sample) * 2 > len(sample):
            return delimiter
    return next((mark for mark in _DELIMITERS for line in sample[-1:] if mark in line), " ")


def _is_comment(line: str) -> bool:
    return line.startswith("#") and not _SPREADSHEET_ERROR.match(line)


def _split_rows(lines: list[str], delimiter: str) -> list[_Row]:
    """Split the lines into cells, dropping comments, titles, empty rows and empty margins."""
    rows = []
    for number, line in enumerate(lines, start=1):
        text = " ".join(line.split()) if delimiter == " " else line
        try:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error as error:
            raise _LineError(number, str(error)) from None
        if any(cell.strip() for cell in cells) and not _is_comment(line):
            rows.append(_Row(number, [sys.intern(cell.strip()) for cell in cells]))
        if len(rows) > limits.TOPOLOGY_NODES + 1:
            raise _LineError(number, f"a matrix may have at most {limits.TOPOLOGY_NODES} hosts")
    while len(rows) > 2 and _is_title(rows[0], rows[1]):
        del rows[0]
    if not rows:
        raise _LineError(1, "the file holds no matrix")
    filled = [column for row in rows for column in _filled_span(row)]
    return [_Row(line, cells[min(filled) : max(filled) + 1]) for line, cells in rows]


def _is_title(row: _Row, following: _Row) -> bool:
    """Return whether `row` is a lone text, and not the host name that starts a lower triangle."""
    first, last = _filled_span(row)
    starts_a_triangle = _filled_span(following) == (0, 1) and _is_named_row(following)
    return first == last and _is_name(row.cells[first]) and not starts_a_triangle


def _is_named_row(row: _Row) -> bool:
    return _is_name(row.cells[0]) and not _is_name(row.cells[1]) and row.cells[1] != "0"


def _filled_span(row: _Row) -> tuple[int, int]:
    columns = range(len(row.cells))
    return next(c for c in columns if row.cells[c]), next(c for c in columns[::-1] if row.cells[c])


def _take_names(rows: list[_Row]) -> tuple[list[str] | None, list[_Row]]:
    """Return the host names, if any, and the rows of values, ordered as the columns are."""
    numbered = _has_numbers_for_names(rows)
    header = rows[0] if numbered or _is_header(rows[0]) else None
    if header and not (rows := rows[1:]):
        raise _LineError(header.line, "there are names, but no rows of numbers below them")
    row_names = None
    if numbered or _mostly_names([row.cells[0] for row in rows]):
        row_names = _distinct([(row.line, row.cells[0]) for row in rows])
        rows = [_Row(line, cells[1:]) for line, cells in rows]
    if header is None:
        return row_names, _squared(rows, None)
    first, *rest = header.cells
    has_corner = row_names and (first not in row_names or first in rest)
    column_names = _distinct([(header.line, name) for name in header.cells[bool(has_corner) :]])
    if row_names is None:
        return column_names, _squared(rows, len(column_names))
    by_name, columns = dict(zip(row_names, rows, strict=True)), set(column_names)
    for name, row in by_name.items():
        if name not in columns:
            raise _LineError(row.line, f"no column is named {name!r}, as this row is")
    if missing := [name for name in column_names if name not in by_name]:
        raise _LineError(header.line, f"no row is named {missing[0]!r}, as a column is")
    return column_names, _squared([by_name[name] for name in column_names], len(column_names))


def _is_header(row: _Row) -> bool:
    return (not row.cells[0] or _is_name(row.cells[0])) and _mostly_names(row.cells[1:])


def _mostly_names(cells: list[str]) -> bool:
    return sum(map(_is_name, cells)) * 2 > len(cells)


def _has_numbers_for_names(rows: list[_Row]) -> bool:
    """Return whether a numeric first row and column are names. The corner cell decides."""
    corner, *column_names = rows[0].cells
    if not column_names or sorted(column_names) != sorted(row.cells[0] for row in rows[1:]):
        return False
    if corner or not all(name.isdigit() for name in column_names):
        return _is_name(corner) and not re.search(r"\d", corner)
    if column_names == [str(number) for number in range(len(column_names))]:
        return True
    if all(_is_unknown(cell) for at, row in enumerate(rows) for cell in row.cells[at : at + 1]):
        return False
    cause = "these could be hosts or distances; write `host` or 0 in the empty first cell"
    raise _LineError(rows[0].line, cause)


def _distinct(names: list[tuple[int, str]]) -> list[str]:
    seen: dict[str, int] = {}
    for line, name in names:
        if not name or name in seen:
            cause = f"the host {name!r} is named twice" if name else "a name is empty"
            raise _LineError(line, cause)
        seen[name] = line
    return list(seen)


def _squared(rows: list[_Row], named: int | None) -> list[_Row]:
    """Check that the rows form a square or a lower triangle, and pad a triangle to a square."""
    widths = [len(row.cells) for row in rows]
    is_triangle = len(rows) > 1 and widths[0] < 2 and set(np.diff(widths)) == {1}
    size = named or (len(rows) if is_triangle else Counter(widths).most_common(1)[0][0])
    for row in rows:
        if any(row.cells[size:]) or (len(row.cells) < size and not is_triangle):
            raise _LineError(row.line, f"expected {size} values, found {len(row.cells)}")
    if len(rows) != size:
        line = rows[min(size, len(rows) - 1)].line
        raise _LineError(line, f"{size} columns of values need {size} rows, not {len(rows)}")
    return [_Row(line, (cells + [""] * size)[:size]) for line, cells in rows]


def _numbers(rows: list[_Row], unit: str, delimiter: str) -> Floats:
    spellings = set[str]().union(*(row.cells for row in rows))
    mark = _decimal_mark(spellings, delimiter)
    values: dict[str, float] = {}
    matrix = np.empty((len(rows), len(rows)), np.float32)
    for host, (line, cells) in enumerate(rows):
        for column, cell in enumerate(cells, start=1):
            try:
                if cell not in values:
                    values[cell] = _microseconds(cell, unit, mark)
            except ValueError as error:
                raise _LineError(line, f"value {column}, {cell[:40]!r}, {error}") from None
        matrix[host] = [values[cell] for cell in cells]
    # A triangle that was saved without its diagonal would put every value off by one host.
    one_sided = np.isnan(matrix[0, 1:]).all() or np.isnan(matrix[1:, 0]).all()
    if one_sided and (matrix.diagonal() > 0).all():
        raise _LineError(rows[0].line, "a triangle needs its diagonal of zeros")
    matrix[matrix == 0] = np.nan
    return matrix


def _is_unknown(cell: str) -> bool:
    return cell.lower() in _UNKNOWN_CELLS


def _is_name(cell: str) -> bool:
    return not (_is_unknown(cell) or cell.lower() in _UNREACHABLE_CELLS or _valid_marks(cell))


def _decimal_mark(cells: Collection[str], delimiter: str) -> str | None:
    """Return the file's decimal mark, "." or ",", or None if cells like `1,234` are ambiguous."""
    marks = [found for cell in cells if (found := _valid_marks(cell))]
    if "." in marks or "," in marks:
        return "." if marks.count(".") >= marks.count(",") else ","
    if not any("," in cell for cell in cells if _valid_marks(cell)):
        # Read 1.234 as a fraction, unless it is beside integers in a European spreadsheet's format.
        whole = any(cell.isdigit() and cell.strip("0") for cell in cells)
        return None if delimiter in ";\t" and whole else "."
    return None


def _microseconds(cell: str, unit: str, mark: str | None) -> float:
    """Parse a cell. Return NaN for unknown and infinity for unreachable, or raise `ValueError`."""
    if _is_unknown(cell):
        return math.nan
    if cell.lower() in _UNREACHABLE_CELLS:
        return math.inf
    if not (marks := _valid_marks(cell)) or not (quantity := _quantity(cell)):
        raise ValueError("is not a number; leave it empty if unknown, or write unreachable")
    number, own_unit = quantity.groups()
    if mark is None and re.search("[.,]", number):
        whole = re.sub("[.,]", "", number)
        raise ValueError(f"could be a fraction or {whole}; write {whole} or {number}0")
    mark = mark or "."
    if mark not in marks:
        raise ValueError(f"does not use {mark!r} as its decimal mark, as the other cells do")
    value = float(number.replace("," if mark == "." else ".", "").replace(",", "."))
    if value < 0:
        raise ValueError("is negative; leave it empty if unknown, or write unreachable")
    if (value := value * _MICROSECONDS_IN[own_unit or unit]) > limits.RTT_US:
        raise ValueError(f"is over a minute in {own_unit or unit}; is --unit right?")
    return value


def _quantity(cell: str) -> re.Match[str] | None:
    return _QUANTITY.fullmatch(_SPACING.sub("", cell.lower().replace("\N{MINUS SIGN}", "-")))


def _valid_marks(cell: str) -> str:
    """Return the decimal marks with which the cell is a valid number, as a string."""
    if not (quantity := _quantity(cell)):
        return ""
    return "".join(mark for mark, number in _NUMBER_WITH.items() if number.fullmatch(quantity[1]))
