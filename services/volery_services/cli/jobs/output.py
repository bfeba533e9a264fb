"""`volery logs`, and how a job's output reaches our own two streams."""

import sys
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from volery import limits
from volery.client.blocking import Client
from volery.errors import VoleryError
from volery.messages.status import LogChunk, StreamName
from volery.units import Size
from volery_services.cli.flags import Job

app = typer.Typer()

LabelFlag = Annotated[bool, typer.Option("--label", help="Begin each line with [TASK.RANK].")]

_LONGEST_LINE = 64 * limits.KIB


@app.command()
def logs(
    job: Job,
    task: Annotated[int | None, typer.Option(min=0, help="Only this task of an array.")] = None,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank.")] = None,
    attempt: Annotated[int | None, typer.Option(min=1, help="Not the latest attempt.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
    label: LabelFlag = False,
    json: Annotated[bool, typer.Option("--json", help="Print a JSON line a chunk.")] = False,
) -> None:
    """Print a job's output. Its streams go to ours, and if any of it is missing we exit 1."""
    labels, missing = Labels(), 0
    with Client() as client:
        for chunk in client.logs(job, task=task, rank=rank, attempt=attempt, follow=follow):
            missing += chunk.missing_bytes
            if json:
                print(chunk.model_dump_json(), flush=True)
            else:
                write(labels.take(chunk) if label else [(chunk.stream, chunk.data)])
    write(labels.finish())
    if missing:
        raise incomplete(job, missing)


def incomplete(job: int, missing: int) -> VoleryError:
    cause = "it was past `output_limit`, its node's disk was full, or the store no longer has it"
    return VoleryError("not_found", f"{Size(missing)} of job {job}'s output is missing: {cause}")


def write(pieces: Iterable[tuple[StreamName, bytes]]) -> None:
    for name, data in pieces:
        stream = (sys.stdout if name == "stdout" else sys.stderr).buffer
        stream.write(data)
        stream.flush()


class Labels:
    """Labels whole lines. The start of a line waits for its end, so that ranks never mix in one."""

    def __init__(self) -> None:
        self._task = self._attempt = 0
        self._unfinished: dict[tuple[int, StreamName], bytes] = {}

    def take(self, chunk: LogChunk) -> Iterator[tuple[StreamName, bytes]]:
        if (chunk.task, chunk.attempt) != (self._task, self._attempt):
            yield from self.finish()
            self._task, self._attempt = chunk.task, chunk.attempt
        source = (chunk.rank, chunk.stream)
        *lines, rest = (self._unfinished.pop(source, b"") + chunk.data).split(b"\n")
        if len(rest) > _LONGEST_LINE:
            lines.append(rest)
        elif rest:
            self._unfinished[source] = rest
        yield chunk.stream, self._labelled(chunk.rank, lines)

    def finish(self) -> Iterator[tuple[StreamName, bytes]]:
        for (rank, stream), rest in sorted(self._unfinished.items()):
            yield stream, self._labelled(rank, [rest])
        self._unfinished.clear()

    def _labelled(self, rank: int, lines: list[bytes]) -> bytes:
        return b"".join(b"[%d.%d] %b\n" % (self._task, rank, line) for line in lines)
