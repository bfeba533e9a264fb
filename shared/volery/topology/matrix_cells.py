"""What one cell of a matrix file means."""

import math
import re
from collections.abc import Collection

from volery import limits

MICROSECONDS_IN = {"us": 1.0, "µs": 1.0, "μs": 1.0, "ms": 1e3, "s": 1e6}
UNREACHABLE = "unreachable"

_GAPS = {"", "-", "\N{EN DASH}", "\N{EM DASH}", "?", "na", "n/a", "#n/a", "nan", "unknown"}
_CUTS = {UNREACHABLE, "inf", "infinity", "∞", "timeout"}
_SPACING = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))")
_QUANTITY = re.compile(r"([+-]?[.,]?\d[\d.,]*(?:e[+-]?\d+)?)\s*(us|µs|μs|ms|s)?")
_NUMBER_WITH = {
    mark: re.compile(
        rf"[+-]?(?:\d*|[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}}){{1,2}})(?:[{mark}]\d*)?(?:e[+-]?\d+)?"
    )
    for mark, grouping in (".,", ",.")
}


def is_gap(cell: str) -> bool:
    return cell.lower() in _GAPS


def is_name(cell: str) -> bool:
    return not (is_gap(cell) or cell.lower() in _CUTS or _marks(cell))


def decimal_mark(cells: Collection[str], delimiter: str) -> str | None:
    """Whether `1.5` or `1,5` is the file's way. None if that cannot be told, and matters."""
    marks = [found for cell in cells if (found := _marks(cell))]
    if "." in marks or "," in marks:
        return "." if marks.count(".") >= marks.count(",") else ","
    if not any("," in cell for cell in cells if _marks(cell)):
        # 1.234 is a fraction, except that beside 950, as some spreadsheets save it, it may not be.
        whole = any(cell.isdigit() and cell.strip("0") for cell in cells)
        return None if delimiter in ";\t" and whole else "."
    return None


def microseconds(cell: str, unit: str, mark: str | None) -> float:
    """NaN for a gap and infinity for unreachable. Raises `ValueError` with the cause."""
    if is_gap(cell):
        return math.nan
    if cell.lower() in _CUTS:
        return math.inf
    if not (marks := _marks(cell)) or not (quantity := _quantity(cell)):
        raise ValueError(f"is not a number; leave it empty if unknown, or write {UNREACHABLE}")
    number, own_unit = quantity.groups()
    if mark is None and re.search("[.,]", number):
        whole = re.sub("[.,]", "", number)
        raise ValueError(f"could be a fraction or {whole}; write {whole} or {number}0")
    mark = mark or "."
    if mark not in marks:
        raise ValueError(f"does not use {mark!r} as its decimal mark, as the other cells do")
    value = float(number.replace("," if mark == "." else ".", "").replace(",", "."))
    if value < 0:
        raise ValueError(f"is negative; leave it empty if unknown, or write {UNREACHABLE}")
    if (value := value * MICROSECONDS_IN[own_unit or unit]) > limits.RTT_US:
        raise ValueError(f"is over a minute in {own_unit or unit}; is --unit right?")
    return value


def _quantity(cell: str) -> re.Match[str] | None:
    return _QUANTITY.fullmatch(_SPACING.sub("", cell.lower().replace("\N{MINUS SIGN}", "-")))


def _marks(cell: str) -> str:
    """The decimal marks under which the cell is a number."""
    if not (quantity := _quantity(cell)):
        return ""
    return "".join(mark for mark, number in _NUMBER_WITH.items() if number.fullmatch(quantity[1]))
