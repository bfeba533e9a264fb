"""A job between its user and the bus: checked first, and only then is its luggage uploaded."""

import contextlib
import itertools
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Number
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import ValidationError

from volery import limits, notices
from volery.errors import VoleryError
from volery.messages.spec import DEPENDENCY_FIELDS, JobSpec, Text
from volery.submitter import surroundings
from volery.wire import Request, build

if TYPE_CHECKING:
    from volery.files.blobs import Progress
    from volery.files.link import StoreLink

LUGGAGE = ("send", "requirements", "each_line")
"""What is given as files or lines on this machine, and may have to go through the store."""
LISTS = ("send", "results", "require_data", "prefer_data", *DEPENDENCY_FIELDS)
"""Fields for which one value may stand in place of a list."""


class _Paths(Request):
    send: tuple[Text, ...] = ()
    requirements: Text | None = None


class Draft(NamedTuple):
    spec: JobSpec
    luggage: dict[str, Any]
    base: Path | None = None
    """Where relative paths count from, if not from this folder."""

    @classmethod
    def of(
        cls,
        fields: Mapping[str, Any],
        model: type[JobSpec] = JobSpec,
        base: Path | None = None,
        *,
        strict: bool | None = None,
    ) -> Self:
        """`strict=False` takes numbers and truth values as text."""
        given = {name: _plain(value) for name, value in fields.items() if value is not None}
        if isinstance(indices := given.get("array"), range):
            given["array"] = f"{indices.start}-{indices.stop - 1}:{indices.step}"
        for name in given.keys() & {"cwd", "checkpoint_dir"}:
            if isinstance(given[name], str | os.PathLike):
                given[name] = os.path.abspath(Path(base or ".", given[name]))
        for name in given.keys() & LISTS:
            if isinstance(given[name], str | int | os.PathLike):
                given[name] = [given[name]]
        luggage = {name: given.pop(name) for name in LUGGAGE if name in given}
        if "each_line" in luggage:
            given["each_line"] = [""]  # A stand-in, so that conflicts show before an upload.
            luggage["each_line"] = _lines(luggage["each_line"])
        try:
            if paths := {name: luggage[name] for name in luggage.keys() & _Paths.model_fields}:
                luggage |= _Paths.model_validate(paths).model_dump(include=set(paths))
            return cls(model.model_validate(given, strict=strict), luggage, base)
        except ValidationError as error:
            raise VoleryError.from_validation(error) from None

    @classmethod
    def from_here(cls, command: Sequence[str] | JobSpec, fields: Mapping[str, Any]) -> Self:
        """It has a key, which makes a resend safe, and starts in our folder where it can."""
        given = _fields_set(command) if isinstance(command, JobSpec) else {"command": command}
        if fields.get("key") is not None:
            given.pop("copy_of", None)  # The key is now the caller's own choice.
        given |= {name: value for name, value in fields.items() if value is not None}
        here = Path.cwd()
        ours = {} if "copy_of" in given else surroundings(here)
        return cls.of({"key": new_key(), **ours} | given, base=here)


class Packer:
    """Uploads luggage, or with no link only reads it. What several jobs share is read once."""

    def __init__(self, link: "StoreLink | None", progress: "Progress | None") -> None:
        self._link = link
        self._progress = progress
        self._packed: dict[object, dict[str, object]] = {}
        self._said: set[str] = set()

    async def pack(self, draft: Draft) -> JobSpec:
        self._say(notices.about_command(draft.spec))
        if not draft.luggage:
            return draft.spec
        fields = _fields_set(draft.spec)
        if "each_line" in draft.luggage:
            del fields["each_line"]  # It holds only the stand-in.
        for name, given in draft.luggage.items():
            fields |= await self._pack(name, given, draft.base)
        spec = build(type(draft.spec), **fields)
        if "requirements" in draft.luggage:
            self._say(notices.about_packages(spec))
        return spec

    def _say(self, texts: Iterable[str]) -> None:
        for text in texts:
            if text not in self._said:
                self._said.add(text)
                notices.log.warning("%s", text)

    async def _pack(self, name: str, given: Any, base: Path | None) -> dict[str, object]:
        from volery.files.blobs import unwatched
        from volery.files.sending import luggage

        if (key := (name, given, base)) not in self._packed:
            self._packed[key] = await luggage(
                self._link, base=base, progress=self._progress or unwatched, **{name: given}
            )
        return self._packed[key]


def new_key() -> str:
    return secrets.token_hex(12)


def as_sent(request: Request) -> bytes:
    payload = request.model_dump_json(exclude_defaults=True).encode()
    if isinstance(request, JobSpec):
        limits.check_request_size(len(payload))
    return payload


@contextlib.contextmanager
def blaming(culprit: object) -> Iterator[None]:
    """Begin a refusal with what it is about."""
    try:
        yield
    except VoleryError as error:
        raise VoleryError(error.code, f"{culprit}: {error.message}") from None


def drained(value: Any) -> Any:
    """An iterator as a list, cut where it is already too long for any job; all else as it is."""
    is_iterator = isinstance(value, Iterator)
    return list(itertools.islice(value, limits.TASKS_PER_JOB + 1)) if is_iterator else value


def _plain(value: object) -> Any:
    """An integer of another kind, such as numpy's, as an `int`."""
    return int(value) if isinstance(value, Integral) and not isinstance(value, int) else value


def _fields_set(spec: JobSpec) -> dict[str, Any]:
    fields = type(spec).model_fields
    return {
        name: value
        for name, value in spec
        if value != fields[name].get_default(call_default_factory=True)
    }


def _lines(given: Any) -> Path | Iterable[object]:
    if isinstance(given, str | os.PathLike):
        return Path(given)
    if not isinstance(given, Iterable) or isinstance(given, Mapping | bytes):
        raise VoleryError("invalid", "each_line: expected a file's path, or a list of lines")
    return (str(item) if isinstance(item, Number | Path) else item for item in drained(given))
