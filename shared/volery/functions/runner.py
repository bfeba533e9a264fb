"""The program of a task: it makes a batch of calls, and leaves their outcomes as its results.

The calls are made in a child. So one that kills its process fails alone, and the rest go on.
"""

import contextlib
import ctypes
import functools
import json
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle

from volery.functions import formats
from volery.functions.formats import Kind, Outcome

Calls = list[tuple[int, bytes]]


def main() -> int:
    folder = Path(os.environ["VOLERY_CALLS"])
    about = json.loads((folder / formats.ABOUT).read_bytes())
    _check_versions(about)
    sys.path[:0] = [os.path.abspath(entry) for entry in about["path"]]
    calls = pickle.loads((folder / formats.batch_file(os.environ["VOLERY_TASK_ID"])).read_bytes())
    outcomes = Path(os.environ["VOLERY_RESULTS_DIR"], formats.OUTCOMES)
    return int(any(_supervise(calls, outcomes, about["stops_at_failure"])))


def _check_versions(about: dict[str, Any]) -> None:
    node = os.environ["VOLERY_NODE"]
    if about["format"] != formats.FORMAT:
        sys.exit(f"node {node} has a release of Volery that cannot read these calls")
    if about["python"] != formats.PYTHON:
        sys.exit(
            f"Python version mismatch: the function comes from {about['python']}, "
            f"and node {node} runs {formats.PYTHON}"
        )


def _supervise(calls: Calls, outcomes: Path, stops_at_failure: bool) -> list[int]:
    """Return the kind of each outcome."""
    kinds: list[int] = []

    def is_over() -> bool:
        return len(kinds) == len(calls) or (stops_at_failure and any(kinds))

    outcomes.touch()
    while not is_over():
        start = outcomes.stat().st_size
        if not (child := os.fork()):
            _work(calls[len(kinds) :], outcomes, stops_at_failure)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with outcomes.open("r+b") as file:
            file.seek(start)
            kinds += (outcome.kind for outcome in formats.read_outcomes(file))
            file.truncate()
            if not is_over():
                Outcome(Kind.FAILED, 0, _death(code).encode()).write_to(file)
                kinds.append(Kind.FAILED)
    return kinds


def _work(calls: Calls, outcomes: Path, stops_at_failure: bool) -> NoReturn:
    code = 1
    try:
        with outcomes.open("ab") as file:
            for function, arguments in calls:
                began_at = time.perf_counter()
                kind, data = _call(function, arguments)
                sys.stdout.flush()  # Or a later call that is killed would take this output along.
                Outcome(kind, time.perf_counter() - began_at, data).write_to(file)
                if kind and stops_at_failure:
                    break
        code = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        ctypes.CDLL(None).fflush(None)  # What C code has printed.
        os._exit(code)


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
