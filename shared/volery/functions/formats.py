"""What travels to a task and back. A task loads this, so it needs the standard library alone."""

import struct
import sys
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import BinaryIO, NamedTuple

FORMAT = 2
PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
"""Functions travel as bytecode, which only the same release of the same Python can run."""

ABOUT = "about.json"
"""Among the calls: the fields of `About`."""
OUTCOMES = "outcomes"
"""Among a task's results: one record for each call that has ended, in order."""

_HEADER = struct.Struct("<BdQ")


class About(NamedTuple):
    """The defaults are for the calls of format 1, which may still be queued."""

    format: int
    python: str
    path: Sequence[str]
    """Where the user's modules may be."""
    stops_at_failure: bool
    first_calls: Sequence[int] = ()
    """For each batch, the number of its first call among all of the `map` or the executor."""
    modules: Sequence[str] = ()
    has_sent_files: bool = True
    has_retries: bool = True


def module_file(name: str) -> str:
    return f"module-{name}.zip"


def call_folder(number: int) -> str:
    """Among a task's results: what that call left in its `$VOLERY_RESULTS_DIR`."""
    return f"call-{number}"


def function_file(number: int) -> str:
    return f"function-{number}"


def batch_file(task: int | str) -> str:
    """A pickled list of calls, each a function's number and its pickled arguments."""
    return f"batch-{task}"


class Kind(IntEnum):
    RETURNED = 0
    """With the pickled value."""
    RAISED = 1
    """With the traceback as text, a NUL, and the pickled exception if it could be pickled."""
    FAILED = 2
    """With the cause as text."""


class Outcome(NamedTuple):
    kind: int
    seconds: float
    data: bytes

    def write_to(self, file: BinaryIO) -> None:
        file.write(_HEADER.pack(self.kind, self.seconds, len(self.data)))
        file.write(self.data)
        file.flush()


def read_outcomes(file: BinaryIO) -> Iterator[Outcome]:
    """Stops before a record that a killed process left unfinished."""
    while True:
        start = file.tell()
        if len(header := file.read(_HEADER.size)) == _HEADER.size:
            kind, seconds, size = _HEADER.unpack(header)
            if len(data := file.read(size)) == size:
                yield Outcome(kind, seconds, data)
                continue
        file.seek(start)
        return
