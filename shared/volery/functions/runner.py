"""The program of a task: it makes a batch of calls, and leaves their outcomes as its results.

The calls are made in a child. So one that kills its process fails alone, and the rest go on.
"""

import contextlib
import ctypes
import functools
import importlib.util
import json
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NoReturn

import cloudpickle

from volery.functions import formats, randomness
from volery.functions.folders import CallFolders
from volery.functions.formats import About, Kind, Outcome

Calls = list[tuple[int, bytes]]


def main() -> int:
    folder, task = Path(os.environ["VOLERY_CALLS"]), int(os.environ["VOLERY_TASK_ID"])
    about = _read_about(folder)
    sys.path[:0] = [os.path.abspath(entry) for entry in about.path]
    archives = {name: str(folder / formats.module_file(name)) for name in about.modules}
    sys.path[:0] = [archive for name, archive in archives.items() if not _has(name, archive)]
    calls = pickle.loads((folder / formats.batch_file(task)).read_bytes())
    first_call = about.first_calls[task] if about.first_calls else 0
    with contextlib.closing(CallFolders(has_sent_files=about.has_sent_files)) as folders:
        return int(any(_Batch(calls, first_call, about, folders).supervise()))


def _read_about(folder: Path) -> About:
    node, fields = os.environ["VOLERY_NODE"], json.loads((folder / formats.ABOUT).read_bytes())
    if fields["format"] > formats.FORMAT:
        sys.exit(f"node {node} has a release of Volery that cannot read these calls")
    if fields["python"] != formats.PYTHON:
        sys.exit(
            f"Python version mismatch: the function comes from {fields['python']}, "
            f"and node {node} runs {formats.PYTHON}"
        )
    return About(**fields)


def _has(name: str, archive: str) -> bool:
    """Whether importing the module here would find the submitter's source, and its data files."""
    import zipfile

    if not (spec := importlib.util.find_spec(name)):
        return False
    place = next(iter(spec.submodule_search_locations or ()), spec.origin or "")
    with zipfile.ZipFile(archive) as sources, contextlib.suppress(OSError):
        files = (it for it in sources.namelist() if not it.endswith("/"))
        return all((Path(place).parent / it).read_bytes() == sources.read(it) for it in files)
    return False


class _Batch:
    def __init__(self, calls: Calls, first_call: int, about: About, folders: CallFolders) -> None:
        self._calls = calls
        self._first_call = first_call
        self._about = about
        self._folders = folders
        self._outcomes = folders.results / formats.OUTCOMES
        self._kinds: list[int] = []

    @property
    def _is_over(self) -> bool:
        has_stopped = self._about.stops_at_failure and any(self._kinds)
        return has_stopped or len(self._kinds) == len(self._calls)

    def supervise(self) -> list[int]:
        """Make the calls that have no outcome yet, and return the kind of each outcome."""
        self._resume()
        while not self._is_over:
            start = self._outcomes.stat().st_size
            if not (child := os.fork()):
                self._work()
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            with self._outcomes.open("r+b") as file:
                file.seek(start)
                self._kinds += (outcome.kind for outcome in formats.read_outcomes(file))
                file.truncate()
                if not self._is_over:
                    self._record(Outcome(Kind.FAILED, 0, _death(code).encode()), file)
        return self._kinds

    def _resume(self) -> None:
        """Keep the outcomes that came with a checkpoint. A retry goes back to the first failure."""
        is_resumed, end = self._outcomes.exists(), 0
        self._outcomes.touch()
        with self._outcomes.open("r+b") as file:
            for outcome in formats.read_outcomes(file):
                if outcome.kind and self._about.has_retries:
                    is_resumed = False
                    break
                self._kinds.append(outcome.kind)
                end = file.tell()
            file.truncate(end)
        if not is_resumed:
            numbers = range(self._first_call, self._first_call + len(self._calls))
            self._folders.start_again_at(numbers[len(self._kinds) :])

    def _work(self) -> NoReturn:
        code = 1
        try:
            with self._outcomes.open("ab") as file:
                for function, arguments in self._calls[len(self._kinds) :]:
                    randomness.first_call = self._first_call + len(self._kinds)
                    began_at = time.perf_counter()
                    kind, data = _call(function, arguments)
                    sys.stdout.flush()  # Or a later call that is killed would take this along.
                    self._record(Outcome(kind, time.perf_counter() - began_at, data), file)
                    if kind and self._about.stops_at_failure:
                        break
            code = 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            ctypes.CDLL(None).fflush(None)  # What C code has printed.
            os._exit(code)

    def _record(self, outcome: Outcome, file: BinaryIO) -> None:
        self._folders.finish_call(self._first_call + len(self._kinds))
        outcome.write_to(file)
        self._kinds.append(outcome.kind)


def _call(number: int, arguments: bytes) -> tuple[Kind, bytes]:
    try:
        function = _function(number)
        positional, named = pickle.loads(arguments)
        value = function(*positional, **named)
    except BaseException as error:
        return Kind.RAISED, _pickled_error(error)
    try:
        return Kind.RETURNED, cloudpickle.dumps(value)
    except Exception as error:
        return Kind.FAILED, f"its result cannot be pickled: {error}".encode(errors="replace")


@functools.cache
def _function(number: int) -> Callable[..., object]:
    path = Path(os.environ["VOLERY_CALLS"], formats.function_file(number))
    function: Callable[..., object] = pickle.loads(path.read_bytes())
    return function


def _pickled_error(error: BaseException) -> bytes:
    import traceback

    from tblib import pickling_support

    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # Less `_call`.
    text = "".join(traceback.format_exception(error))
    sys.stderr.write(text)
    pickled = b""
    with contextlib.suppress(Exception):
        pickling_support.install(error)
        pickled = cloudpickle.dumps(error)
    return text.replace("\0", "").encode(errors="replace") + b"\0" + pickled


def _death(code: int) -> str:
    if code < 0:
        return f"its process was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"its process exited with code {code}"


if __name__ == "__main__":
    sys.exit(main())
