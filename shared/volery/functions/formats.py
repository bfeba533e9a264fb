"""Defines the files that go to a task and back. It imports only the standard library.

Stored jobs test whether this file exists on a node, so it must keep its name.
"""

import struct
import sys
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import BinaryIO, NamedTuple

FORMAT = 2
PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
"""The implementation and minor version of Python. Pickled bytecode runs only on the same one."""

MANIFEST = "about.json"
"""The file, uploaded with the calls, that holds the `Manifest` as JSON."""
OUTCOMES = "outcomes"
"""The file in a task's results that has one `CallOutcome` for each finished call, in order."""

_HEADER = struct.Struct("<BdQ")


class Manifest(NamedTuple):
    """Settings for all the batches of a job. The defaults serve jobs stored in format 1."""

    format: int
    python: str
    path: Sequence[str]
    """The folders to search for the user's modules."""
    stops_at_failure: bool
    first_calls: Sequence[int] = ()
    """The number of each batch's first call, counted over the whole `map` or executor."""
    modules: Sequence[str] = ()
    has_sent_files: bool = True
    has_retries: bool = True


def module_file(name: str) -> str:
    return f"module-{name}.zip"


def call_folder(number: int) -> str:
    """Name the folder in a task's results that holds what this call left in its results folder."""
    return f"call-{number}"


def function_file(number: int) -> str:
    return f"function-{number}"


def batch_file(task: int | str) -> str:
    """Name the file that holds a task's pickled list of (function number, pickled arguments)."""
    return f"batch-{task}"


class OutcomeKind(IntEnum):
    RETURNED = 0
    """The outcome's data is the pickled return value."""
    RAISED = 1
    """The data is the traceback as text, a NUL, and the pickled exception if it can be pickled."""
    FAILED = 2
    """The data is a message: the process died, or the return value could not be pickled."""


class CallOutcome(NamedTuple):
    kind: int
    seconds: float
    data: bytes

    def write_to(self, file: BinaryIO) -> None:
        file.write(_HEADER.pack(self.kind, self.seconds, len(self.data)))
        file.write(self.data)
        file.flush()


def read_outcomes(file: BinaryIO) -> Iterator[CallOutcome]:
    """Yield the complete records, and leave `file` at the start of any truncated last one."""
    while True:
        start = file.tell()
        if len(header := file.read(_HEADER.size)) == _HEADER.size:
            kind, seconds, size = _HEADER.unpack(header)
            if len(data := file.read(size)) == size:
                yield CallOutcome(kind, seconds, data)
                continue
        file.seek(start)
        return
