"""Runs batches of calls as one job, with a task for each, and brings the answers back."""

import asyncio
import contextlib
import itertools
import os
import shlex
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from volery import notices
from volery.draft import Draft, Packer
from volery.errors import VoleryError
from volery.files.blobs import off_loop
from volery.files.link import StoreLink
from volery.files.sending import send_plainly
from volery.functions import formats
from volery.functions.calls import Answer, Call, Pickling, read_answers, write_batches
from volery.functions.modules import OwnModules, import_path
from volery.messages.spec import JobSpec
from volery.messages.status import JobState, JobStatus, LogChunk
from volery.transport.connection import Connection

_OURS_TO_SET = {
    *("command", "script", "calls", "key", "array", "each_line", "stored_lines"),
    *("max_fails", "ranks", "nodes", "service", "stdin", "script_path"),
}
_UPLOADS_AT_ONCE = 8
_EXPLAIN_AFTER_S, _LOOK_AGAIN_S = 5.0, 20.0
_LAST_WORDS = 2_000


def draft_of(fields: Mapping[str, Any]) -> Draft:
    """What all the jobs of a map or an executor have in common."""
    if taken := fields.keys() & _OURS_TO_SET:
        raise VoleryError("invalid", f"{min(taken)}: cannot be set for Python functions")
    script = _launcher(has_packages=bool(fields.get("requirements") or fields.get("packages")))
    return Draft.from_here((), {**fields, "script": script})


def _launcher(has_packages: bool) -> str:
    """The job's own Python; or else ours, if the node has it; or else the agent's."""
    ours, ours_too = shlex.quote(sys.executable), shlex.quote(formats.__file__)
    choice = (
        'python="$VIRTUAL_ENV/bin/python"'
        if has_packages
        else f'[ -x {ours} ] && [ -f {ours_too} ] && python={ours} || python="$VOLERY_PYTHON"'
    )
    return f'{choice}\nexec "$python" -P -m volery.functions.runner\n'


class JobClient(Protocol):
    """The methods of `AsyncClient` that `CallJobs` uses."""

    async def submit(self, /, **fields: Any) -> int: ...
    async def status(self, job: int) -> JobStatus: ...
    async def wait(self, job: int, timeout_s: float | None) -> JobStatus: ...
    async def cancel(self, job: int) -> JobStatus: ...
    async def fetch(self, job: int, to: str) -> object: ...
    async def discard(self, job: int) -> None: ...
    def logs(self, job: int, *, task: int | None) -> AsyncIterator[LogChunk]: ...


class CallJobs:
    def __init__(
        self, client: JobClient, connection: Connection, draft: Draft, pickling: Pickling
    ) -> None:
        self.pickling = pickling
        self._modules = OwnModules()
        self._client = client
        self._connection = connection
        self._draft = draft
        self._spec: JobSpec | None = None
        self._has_submitted = False
        self._packing = asyncio.Lock()
        self._uploads = asyncio.Semaphore(_UPLOADS_AT_ONCE)

    async def run(
        self,
        name: str,
        batches: Sequence[Sequence[Call]],
        first_call: int,
        *,
        stops_at_failure: bool = False,
        timeout_s: float | None = None,
    ) -> list[Answer]:
        """One answer for each call; or, with `stops_at_failure`, a call's error is raised."""
        fields = await self._upload(name, batches, first_call, stops_at_failure)
        async with self._job(fields) as job, self._explaining(job):
            status = await self._client.wait(job, timeout_s)
        answered = await self._fetch(status, len(batches))
        if stops_at_failure:
            for answer in (answer for answers in answered for answer in answers):
                if isinstance(answer.error, StopIteration):  # No coroutine can raise it.
                    raise VoleryError("failed", "a call raised StopIteration") from answer.error
                if answer.error is not None:
                    raise answer.error
        if any(len(answers) < len(batch) for answers, batch in zip(answered, batches, strict=True)):
            failure = await self._failure(status)
            if stops_at_failure:
                raise failure
            for answers, batch in zip(answered, batches, strict=True):
                answers += [Answer(error=failure)] * (len(batch) - len(answers))
        return [answer for answers in answered for answer in answers]

    async def _upload(
        self, name: str, batches: Sequence[Sequence[Call]], first_call: int, stops_at_failure: bool
    ) -> dict[str, Any]:
        link = await StoreLink.over(self._connection)
        async with self._packing:
            spec = self._spec = self._spec or await Packer(link, None).pack(self._draft)
            modules = await off_loop(self._modules.archives, self.pickling.modules)
        about = formats.About(
            format=formats.FORMAT,
            python=formats.PYTHON,
            path=import_path(self._draft.base if spec.files else None),
            stops_at_failure=stops_at_failure,
            first_calls=list(itertools.accumulate(map(len, batches[:-1]), initial=first_call)),
            modules=list(modules),
            has_sent_files=spec.files is not None,
            has_retries=spec.retries > 0,
        )
        async with self._uploads:
            with tempfile.TemporaryDirectory(prefix="volery-calls-") as temporary:
                folder = Path(temporary)
                await off_loop(write_batches, folder, batches, about, modules)
                digest = await send_plainly(link, folder)
        return {
            "command": spec.model_copy(update={"key": None}),
            "name": spec.name or name,
            "calls": digest,
            "array": f"0-{len(batches) - 1}" if len(batches) > 1 else None,
            "max_fails": 0 if stops_at_failure and len(batches) > 1 else None,
        }

    @contextlib.asynccontextmanager
    async def _job(self, fields: dict[str, Any]) -> AsyncIterator[int]:
        """The job is cancelled if we stop waiting for it, even while it is being submitted."""
        submitting = asyncio.ensure_future(self._client.submit(**fields))
        try:
            yield await asyncio.shield(submitting)
        except BaseException:
            with contextlib.suppress(VoleryError):
                await self._client.cancel(await submitting)
            raise

    @contextlib.asynccontextmanager
    async def _explaining(self, job: int) -> AsyncIterator[None]:
        """Say why our first job does not start, and why any job's answers cannot be stored.

        That later jobs wait their turn is no news.
        """

        async def explain() -> None:
            for look in itertools.count():
                await asyncio.sleep(_EXPLAIN_AFTER_S if is_first and not look else _LOOK_AGAIN_S)
                with contextlib.suppress(VoleryError):
                    status = await self._client.status(job)
                    if is_first and not look and status.state is JobState.QUEUED:
                        notices.log.warning("job %d is queued: %s", job, status.reason)
                    if status.waits_for_store:
                        notices.log.warning("job %d: %s", job, status.reason)
                        return

        is_first, self._has_submitted = not self._has_submitted, True
        task = asyncio.create_task(explain())
        try:
            yield
        finally:
            task.cancel()

    async def _fetch(self, job: JobStatus, tasks: int) -> list[list[Answer]]:
        """The job's results are discarded afterwards, unless the calls have left files there."""

        def read(folder: Path) -> tuple[list[list[Answer]], bool]:
            places = {f"task {n} of job {job.id}": folder / str(n) for n in range(tasks)}
            places = places if tasks > 1 else {f"job {job.id}": folder}
            names = (name for it in places.values() if it.exists() for name in os.listdir(it))
            has_files = any(name != formats.OUTCOMES for name in names)
            return [read_answers(place, where) for where, place in places.items()], has_files

        with tempfile.TemporaryDirectory(prefix="volery-answers-") as folder:
            await self._client.fetch(job.id, folder)
            answered, has_files = await off_loop(read, Path(folder))
        if job.state is JobState.COMPLETED and ";" in job.reason:  # Notes follow a semicolon.
            notices.log.warning("job %d completed: %s", job.id, job.reason)
        if has_files:
            notices.log.warning("the calls left files; `volery fetch %d` copies them", job.id)
        else:
            with contextlib.suppress(VoleryError):  # They would only expire later.
                await self._client.discard(job.id)
        return answered

    async def _failure(self, job: JobStatus) -> VoleryError:
        """Why calls got no answer: the job's reason, and what a failed task last wrote."""
        message = f"job {job.id} {job.state}: {job.reason}"
        if job.state is JobState.COMPLETED:
            return VoleryError("not_found", f"the results of job {job.id} are no longer stored")
        if job.state is JobState.FAILED:
            task = job.failures[0].first[0].task if job.failures else 0
            words = b""
            with contextlib.suppress(VoleryError):
                async for chunk in self._client.logs(job.id, task=task):
                    if chunk.stream == "stderr":
                        words = (words + chunk.data)[-_LAST_WORDS:]
            message = f"{message}\n{words.decode(errors='replace')}".rstrip()
        return VoleryError("failed", message)


def name_of(function: object) -> str:
    function = getattr(function, "func", function)  # As of a `functools.partial`.
    return str(getattr(function, "__name__", type(function).__name__))[:64] or "function"
