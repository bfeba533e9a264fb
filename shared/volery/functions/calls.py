"""The submitter's side of pickling: calls on their way out, and outcomes on their way back."""

import io
import json
import pickle
import site
import sys
from collections.abc import Sequence
from operator import methodcaller
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle

from volery.errors import VoleryError
from volery.functions import formats
from volery.functions.formats import Kind, Outcome


class Call(NamedTuple):
    """Both parts are pickled."""

    function: bytes
    arguments: bytes


class Answer(NamedTuple):
    value: Any = None
    error: Exception | None = None
    seconds: float | None = None
    """How long the call took, if it is known to have been made."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        """cloudpickle drops the file name of code, without which a traceback shows no lines."""
        if isinstance(value, CodeType) and value.co_filename:
            restore = methodcaller("replace", co_filename=value.co_filename)
            return restore, (value.replace(co_filename=""),)
        return super().reducer_override(value)


def pickled(value: object, what: str) -> bytes:
    try:
        _Pickler(buffer := io.BytesIO()).dump(value)
    except Exception as error:
        raise VoleryError("invalid", f"{what} cannot be pickled: {error}") from error
    return buffer.getvalue()


def write_batches(
    folder: Path, batches: Sequence[Sequence[Call]], *, path: list[str], stops_at_failure: bool
) -> None:
    numbers: dict[bytes, int] = {}
    for task, batch in enumerate(batches):
        calls = [(numbers.setdefault(c.function, len(numbers)), c.arguments) for c in batch]
        (folder / formats.batch_file(task)).write_bytes(pickle.dumps(calls))
    for function, number in numbers.items():
        (folder / formats.function_file(number)).write_bytes(function)
    about = {"format": formats.FORMAT, "python": formats.PYTHON, "path": path}
    (folder / formats.ABOUT).write_text(json.dumps(about | {"stops_at_failure": stops_at_failure}))


def own_import_path() -> list[str]:
    """Where the user's own modules are. What is installed belongs to this interpreter alone."""
    installed = [sys.base_prefix + "/lib", *site.getsitepackages(), site.getusersitepackages()]
    entries = (Path(entry).absolute() for entry in sys.path)
    return [str(entry) for entry in entries if not any(map(entry.is_relative_to, installed))]


def read_answers(folder: Path, where: str) -> list[Answer]:
    """Of the calls that a task got through, given its results."""
    if not (outcomes := folder / formats.OUTCOMES).exists():
        return []
    with outcomes.open("rb") as file:
        return [_answer(outcome, where) for outcome in formats.read_outcomes(file)]


def _answer(outcome: Outcome, where: str) -> Answer:
    if outcome.kind == Kind.RAISED:
        return Answer(error=_exception(outcome.data, where), seconds=outcome.seconds)
    if outcome.kind == Kind.FAILED:
        return Answer(error=VoleryError("failed", f"a call in {where}: {outcome.data.decode()}"))
    try:
        return Answer(pickle.loads(outcome.data), seconds=outcome.seconds)
    except Exception as error:
        failure = VoleryError("failed", f"a result from {where} cannot be unpickled: {error}")
        failure.__cause__ = error
        return Answer(error=failure)


def _exception(data: bytes, where: str) -> Exception:
    """It comes as text if it cannot be rebuilt here, or would end us, as `SystemExit` would."""
    text, _, pickled_error = data.partition(b"\0")
    try:
        error = pickle.loads(pickled_error)
    except Exception:
        error = None
    if not isinstance(error, Exception):
        return VoleryError("failed", f"a call in {where} raised:\n{text.decode().rstrip()}")
    error.add_note(f"Raised in {where}.")
    if isinstance(error, ModuleNotFoundError):
        error.add_note("Give the job your own modules with send=, and packages with requirements=.")
    return error
