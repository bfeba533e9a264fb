"""Validates a job on the client first, and only then uploads its inputs to complete its spec."""

import contextlib
import itertools
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from numbers import Integral, Number
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import ValidationError

from volery import limits, notices, shorthands
from volery.errors import VoleryError
from volery.messages import api, verbs
from volery.messages.spec import DEPENDENCY_FIELDS, JobSpec, Text
from volery.submitter import surroundings
from volery.times import localised
from volery.transport.connection import Connection
from volery.wire import Request, build

if TYPE_CHECKING:
    from volery.files.blobs import Progress
    from volery.files.link import StoreLink

INPUT_FIELDS = ("send", "requirements", "project", "each_line", "each_row")
"""The options that name local files or lines, which may have to be uploaded to the store."""
LISTS = (
    *("send", "secrets", "results", "require_data", "prefer_data", *DEPENDENCY_FIELDS),
    *("env_file", "conditions", "node", "exclude"),
)
"""The fields that accept a single value in place of a list."""

_STAND_INS = {"each_line": [""], "each_row": [{"the row": ""}]}
"""These take the place of lists that are not read yet, to reveal conflicts before any upload."""


class _Paths(Request):
    send: tuple[Text, ...] = ()
    requirements: Text | None = None
    project: Text | None = None


class Draft(NamedTuple):
    """A validated job whose inputs have not been read or uploaded yet."""

    spec: JobSpec
    inputs: dict[str, Any]
    base: Path | None = None
    """The folder that relative paths start from. None means the working directory."""

    @classmethod
    def of(
        cls,
        fields: Mapping[str, Any],
        model: type[JobSpec] = JobSpec,
        base: Path | None = None,
        *,
        strict: bool | None = None,
    ) -> Self:
        """Validate a job's fields. With `strict=False`, numbers and booleans may be text."""
        given = {name: _to_builtin(value) for name, value in fields.items() if value is not None}
        given = shorthands.spelled_out(given, base)
        if isinstance(indices := given.get("array"), range):
            given["array"] = f"{indices.start}-{indices.stop - 1}:{indices.step}"
        if "begin" in given:
            given["begin"] = localised(given["begin"], datetime.now())
        for name in given.keys() & {"cwd", "checkpoint_dir"}:
            if isinstance(given[name], str | os.PathLike):
                given[name] = os.path.abspath(Path(base or ".", given[name]))
        if given.get("image") and (others := given.keys() & {"requirements", "project"}):
            cause = "install the packages in the image"
            raise VoleryError("invalid", f"{min(others)}: cannot be combined with image; {cause}")
        for name in given.keys() & LISTS:
            if isinstance(given[name], str | int | os.PathLike):
                given[name] = [given[name]]
        files = given.get("inputs")
        if isinstance(files, Mapping) and any(isinstance(it, str) for it in files.values()):
            raise VoleryError("invalid", "inputs: expected each file's bytes, not text")
        if "project" in given and (others := given.keys() & {"requirements", "cwd"}):
            raise VoleryError("invalid", f"{min(others)}: cannot be combined with project")
        inputs = {name: given.pop(name) for name in INPUT_FIELDS if name in given}
        for name in inputs.keys() & _STAND_INS:
            given[name], inputs[name] = _STAND_INS[name], _path_or_items(name, inputs[name])
        try:
            if paths := {name: inputs[name] for name in inputs.keys() & _Paths.model_fields}:
                inputs |= _Paths.model_validate(paths).model_dump(include=set(paths))
            return cls(model.model_validate(given, strict=strict), inputs, base)
        except ValidationError as error:
            raise VoleryError.from_validation(error) from None

    @classmethod
    def from_here(cls, command: Sequence[str] | JobSpec, fields: Mapping[str, Any]) -> Self:
        """Draft a job with this process's folder and settings, and a key for safe retries."""
        given = _changed_fields(command) if isinstance(command, JobSpec) else {"command": command}
        if fields.get("key") is not None:
            given.pop("copy_of", None)  # The key is now the caller's own choice.
        given |= {name: value for name, value in fields.items() if value is not None}
        here = Path.cwd()
        inherited = {} if "copy_of" in given else surroundings(here)
        return cls.of({"key": new_key(), **inherited} | given, base=here)


class Packer:
    """Uploads drafts' inputs, each only once. If `store` is None, it only reads them."""

    def __init__(self, store: "StoreLink | None", progress: "Progress | None") -> None:
        self._store = store
        self._progress = progress
        self._packed: dict[object, dict[str, object]] = {}
        self._warnings: set[str] = set()

    async def pack(self, draft: Draft) -> JobSpec:
        spec = await self._with_inputs(draft) if draft.inputs else draft.spec
        self._warn_once(notices.about_command(spec))
        if "requirements" in draft.inputs:
            self._warn_once(notices.about_packages(spec))
        return spec

    async def _with_inputs(self, draft: Draft) -> JobSpec:
        fields, inputs = _changed_fields(draft.spec), dict(draft.inputs)
        for name in inputs.keys() & _STAND_INS:
            del fields[name]
        if "project" in inputs:
            inputs["send"] = (*inputs.get("send", ()), inputs["project"])
        for name in sorted(inputs):  # What is sent comes last, so that mistakes cost no upload.
            fields |= await self._pack(name, inputs[name], draft.base)
        return build(type(draft.spec), **fields)

    def _warn_once(self, texts: Iterable[str]) -> None:
        for text in texts:
            if text not in self._warnings:
                self._warnings.add(text)
                notices.log.warning("%s", text)

    async def _pack(self, name: str, given: Any, base: Path | None) -> dict[str, object]:
        from volery.files.blobs import unwatched
        from volery.files.inputs import upload_inputs

        if (key := (name, given, base)) not in self._packed:
            self._packed[key] = await upload_inputs(
                self._store, base=base, progress=self._progress or unwatched, **{name: given}
            )
        return self._packed[key]


async def submit_spec(connection: Connection, spec: JobSpec) -> api.Submitted:
    """Submit a packed job. An edited copy of an earlier job gets a key of its own."""
    if spec.exclude or any("!=" in condition for condition in spec.conditions):
        await _warn_of_idle_exclusions(connection, spec)
    try:
        return await connection.ask(verbs.SUBMIT, as_sent(spec))
    except VoleryError as error:
        if error.code != "conflict" or spec.copy_of is None:
            raise
    return await connection.ask(verbs.SUBMIT, as_sent(spec.model_copy(update={"key": new_key()})))


async def _warn_of_idle_exclusions(connection: Connection, spec: JobSpec) -> None:
    """Warn of what rules out no node, since a slip there would not make the job wait."""
    pages = connection.pages(verbs.NODES, api.ListNodes())
    for text in notices.about_exclusions(spec, [it async for page in pages for it in page.nodes]):
        notices.log.warning("%s", text)


def new_key() -> str:
    return secrets.token_hex(12)


def as_sent(request: Request) -> bytes:
    payload = request.model_dump_json(exclude_defaults=True).encode()
    if isinstance(request, JobSpec):
        limits.check_request_size(len(payload))
    return payload


@contextlib.contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Put `subject`, such as a file or job name, before the message of any `VoleryError` raised."""
    try:
        yield
    except VoleryError as error:
        raise VoleryError(error.code, f"{subject}: {error.message}") from None


def drained(value: Any) -> Any:
    """Read an iterator into a list, stopping just past the task limit. Leave other values."""
    is_iterator = isinstance(value, Iterator)
    return list(itertools.islice(value, limits.TASKS_PER_JOB + 1)) if is_iterator else value


def _to_builtin(value: object) -> Any:
    """Convert an integer of another type, such as numpy's, to `int`. Return other values as is."""
    return int(value) if isinstance(value, Integral) and not isinstance(value, int) else value


def _changed_fields(spec: JobSpec) -> dict[str, Any]:
    fields = type(spec).model_fields
    return {
        name: value
        for name, value in spec
        if value != fields[name].get_default(call_default_factory=True)
    }


def _path_or_items(name: str, given: Any) -> Path | Iterable[object]:
    if isinstance(given, str | os.PathLike):
        return Path(given)
    if not isinstance(given, Iterable) or isinstance(given, Mapping | bytes):
        items = "lines" if name == "each_line" else "dicts"
        raise VoleryError("invalid", f"{name}: expected a file's path, or a list of {items}")
    return (str(item) if isinstance(item, Number | Path) else item for item in drained(given))
