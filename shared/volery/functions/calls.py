"""Pickles calls and unpickles their outcomes, on the submitter's side."""

import dis
import functools
import io
import json
import pickle
import threading
from collections.abc import Mapping, Sequence
from operator import methodcaller
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from volery.errors import VoleryError
from volery.functions import formats
from volery.functions.formats import CallOutcome, Manifest, OutcomeKind
from volery.functions.randomness import GeneratorPickler


class Call(NamedTuple):
    """A pickled function, and its pickled `(args, kwargs)`."""

    function: bytes
    arguments: bytes


Batches = Sequence[Sequence[Call]]


class CallResult(NamedTuple):
    value: Any = None
    error: Exception | None = None
    seconds: float | None = None
    """How long the call ran. None if it did not run, or its outcome could not be used."""


class CallPickler:
    """Pickles the calls of one `map` or one executor, and records the modules that they need."""

    def __init__(self) -> None:
        self._modules: set[str] = set()
        self._generators = GeneratorPickler()
        self._lock = threading.Lock()

    @property
    def modules(self) -> list[str]:
        with self._lock:
            return list(self._modules)

    def function(self, function: object) -> bytes:
        return self._pickle(function, "the function", is_function=True)

    def arguments(self, args: tuple[object, ...], kwargs: dict[str, object], what: str) -> bytes:
        return self._pickle((args, kwargs), what, is_function=False)

    def _pickle(self, value: object, what: str, is_function: bool) -> bytes:
        pickler = _Pickler(buffer := io.BytesIO())
        pickler.modules, pickler.generators = self._modules, self._generators
        pickler.is_function = is_function
        try:
            with self._lock:
                pickler.dump(value)
        except Exception as error:
            raise VoleryError("invalid", f"{what} cannot be pickled: {error}") from error
        return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    modules: set[str]
    generators: GeneratorPickler
    is_function: bool

    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):
            if not value.co_filename:
                self.modules.update(_imported_by(value))
                return super().reducer_override(value)
            # cloudpickle drops a code object's file name, which a traceback needs to show lines.
            restore = methodcaller("replace", co_filename=value.co_filename)
            return restore, (value.replace(co_filename=""),)
        reduction = self.generators.reduce(value, is_in_function=self.is_function)
        reduction = reduction or super().reducer_override(value)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif callable(value) and isinstance(module := getattr(value, "__module__", None), str):
            # A function that is pickled by value needs its package only for a relative import.
            code = value.__code__ if isinstance(value, FunctionType) else None
            if not code or reduction is NotImplemented or _has_imports(code):
                self.modules.add(module)
        return reduction


def _has_imports(code: CodeType) -> bool:
    inner = (it for it in code.co_consts if isinstance(it, CodeType))
    return bool(_imported_by(code)) or any(map(_has_imports, inner))


@functools.lru_cache(1024)
def _imported_by(code: CodeType) -> tuple[str, ...]:
    return tuple(it.argval for it in dis.get_instructions(code) if it.opname == "IMPORT_NAME")


def write_batches(
    folder: Path, batches: Batches, manifest: Manifest, modules: Mapping[str, bytes]
) -> None:
    """Write the files that a job's tasks read: batches, functions, modules and the manifest."""
    numbers: dict[bytes, int] = {}
    for task, batch in enumerate(batches):
        calls = [(numbers.setdefault(c.function, len(numbers)), c.arguments) for c in batch]
        (folder / formats.batch_file(task)).write_bytes(pickle.dumps(calls))
    for function, number in numbers.items():
        (folder / formats.function_file(number)).write_bytes(function)
    for name, archive in modules.items():
        (folder / formats.module_file(name)).write_bytes(archive)
    (folder / formats.MANIFEST).write_text(json.dumps(manifest._asdict()))


def read_results(folder: Path, where: str) -> list[CallResult]:
    """Return the result of each call that a task finished. `where` names the task in errors."""
    if not (outcomes := folder / formats.OUTCOMES).exists():
        return []
    with outcomes.open("rb") as file:
        return [_result_of(outcome, where) for outcome in formats.read_outcomes(file)]


def _result_of(outcome: CallOutcome, where: str) -> CallResult:
    if outcome.kind == OutcomeKind.RAISED:
        return CallResult(error=_unpickle_exception(outcome.data, where), seconds=outcome.seconds)
    if outcome.kind == OutcomeKind.FAILED:
        message = f"a call in {where}: {outcome.data.decode()}"
        return CallResult(error=VoleryError("failed", message))
    try:
        return CallResult(pickle.loads(outcome.data), seconds=outcome.seconds)
    except Exception as error:
        failure = VoleryError("failed", f"a result from {where} cannot be unpickled: {error}")
        failure.__cause__ = error
        return CallResult(error=failure)


def _unpickle_exception(data: bytes, where: str) -> Exception:
    """Unpickle a call's exception. Wrap its text if that fails, or it is like `SystemExit`."""
    text, _, pickled_error = data.partition(b"\0")
    try:
        error = pickle.loads(pickled_error)
    except Exception:
        error = None
    if not isinstance(error, Exception):
        return VoleryError("failed", f"a call in {where} raised:\n{text.decode().rstrip()}")
    error.add_note(f"Raised in {where}.")
    if isinstance(error, ModuleNotFoundError):
        error.add_note("Give the job packages with requirements=, and other modules with send=.")
    return error
