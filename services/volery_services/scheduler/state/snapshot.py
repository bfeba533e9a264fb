"""Saves and loads the whole state as gzipped JSON lines. The gzip checksum reveals any damage."""

import gzip
import io
import zlib
from collections.abc import Iterator

from pydantic import TypeAdapter, ValidationError

from volery.errors import VoleryError
from volery.wire import Message
from volery_services.scheduler.state.cluster import Head, State
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.nodes import Node

FORMAT = 2
"""It has only added to format 1, whose readers would drop what they do not know."""

_NODE = TypeAdapter(Node)
_JOB = TypeAdapter(Job)


class _Version(Message):
    format: int


class _Preamble(_Version):
    head: Head
    nodes: int


def dump(state: State) -> bytes:
    packed = io.BytesIO()
    with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1, mtime=0) as file:
        file.writelines(line + b"\n" for line in _lines(state))
    return packed.getvalue()


def load(data: bytes) -> State:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            return _read(iter(file))
    except (OSError, EOFError, StopIteration, zlib.error, ValidationError) as error:
        cause = "its content is not Volery's" if isinstance(error, ValidationError) else str(error)
        raise VoleryError("damaged", f"not a whole snapshot: {cause or 'it ends early'}") from None


def check_format(found: int) -> None:
    if found > FORMAT:
        cause = f"written in format {found} by a newer Volery; this one reads {FORMAT}"
        raise VoleryError("damaged", cause)


def _lines(state: State) -> Iterator[bytes]:
    preamble = _Preamble(format=FORMAT, head=state.head, nodes=len(state.nodes))
    yield preamble.model_dump_json(by_alias=True).encode()
    yield from map(_NODE.dump_json, state.nodes.values())
    yield from (_JOB.dump_json(job, by_alias=True) for job in state.jobs.values())


def _read(lines: Iterator[bytes]) -> State:
    first = next(lines)
    check_format(_Version.model_validate_json(first).format)
    preamble = _Preamble.model_validate_json(first)
    state = State(preamble.head)
    for _ in range(preamble.nodes):
        state.add_node(_NODE.validate_json(next(lines)))
    for line in lines:
        state.add_job(_JOB.validate_json(line, extra="ignore"))
    ends = [(job.ended_at, job.id) for job in state.jobs.values() if job.ended_at is not None]
    for ended_at, job_id in sorted(ends):
        state.list_as_ended(state.jobs[job_id], ended_at)
    return state
