"""The bytes that a rank writes to its result and its checkpoints. Pure.

Each line names its writer and has its own number, so no two pieces of any two files are alike.
"""

import itertools
import re
from collections.abc import Iterator

BASH_FUNCTION = 'contents() { seq -f "$1 %.0f" "$2"; }'
"""Prints what `of` returns, given the label and the number of lines."""

_LABEL = re.compile(rb"[^.]*\.\d+\.(\d+)\.\d+\.(\d+) ")


def of(job: str, task: int, attempt: int, rank: int, step: int, lines: int) -> bytes:
    """Return a rank's checkpoint of this step, or for step 0 its result."""
    label = f"{job}.{task}.{attempt}.{rank}.{step}"
    return "".join(f"{label} {number}\n" for number in range(1, lines + 1)).encode()


def file_of(rank: int) -> str:
    return f"rank-{rank}"


def origin(data: bytes) -> tuple[int, int]:
    """Return the attempt and the step that the first line names, or zeros if it names none."""
    found = _LABEL.match(data)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def differences(found: dict[str, bytes], expected: dict[str, bytes]) -> Iterator[str]:
    for name in sorted(found.keys() | expected.keys()):
        if name not in found:
            yield f"{name} is missing"
        elif name not in expected:
            yield f"{name} was never written"
        elif found[name] != expected[name]:
            pairs = enumerate(itertools.zip_longest(found[name], expected[name]))
            at = next(at for at, (one, other) in pairs if one != other)
            yield f"{name} differs at byte {at:,}"
