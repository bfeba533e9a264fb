"""Submits batches of calls as one job, with a task for each batch, and fetches their results."""

import asyncio
import contextlib
import itertools
import os
import shlex
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from volery import notices
from volery.draft import Draft, Packer, submit_spec
from volery.errors import VoleryError
from volery.files.blobs import off_loop
from volery.files.inputs import upload_folder
from volery.files.link import StoreLink
from volery.functions import formats
from volery.functions.calls import Batches, CallPickler, CallResult, read_results, write_batches
from volery.functions.modules import OwnModules, import_path
from volery.messages.spec import JobSpec
from volery.messages.status import JobState, JobStatus, LogChunk
from volery.transport.connection import Connection

_RESERVED_FIELDS = {
    *("command", "script", "calls", "key", "array", "each_line", "stored_lines"),
    *("each_row", "grid"),
    *("max_fails", "ranks", "nodes", "service", "stdin", "script_path", "image"),
}
_ENVIRONMENT_FIELDS = ("requirements", "packages", "project", "project_dir")
_MAX_UPLOADS = 8
_EXPLAIN_AFTER_S, _RECHECK_S = 5.0, 20.0
_STDERR_TAIL_BYTES = 2_000


def draft_of(fields: Mapping[str, Any]) -> Draft:
    """Validate the user's options, and return the draft that a map's or executor's jobs share."""
    if reserved := fields.keys() & _RESERVED_FIELDS:
        raise VoleryError("invalid", f"{min(reserved)}: cannot be set for Python functions")
    script = _launch_script(has_packages=any(map(fields.get, _ENVIRONMENT_FIELDS)))
    return Draft.from_here((), {**fields, "script": script})


def _launch_script(has_packages: bool) -> str:
    """Return a script to start `runner` with the job's Python, else ours, else the agent's."""
    ours, library = shlex.quote(sys.executable), shlex.quote(formats.__file__)
    choice = (
        'python="$VIRTUAL_ENV/bin/python"'
        if has_packages
        else f'[ -x {ours} ] && [ -f {library} ] && python={ours} || python="$VOLERY_PYTHON"'
    )
    return f'{choice}\nexec "$python" -P -m volery.functions.runner\n'


class JobClient(Protocol):
    """The methods of `AsyncClient` that `CallJobs` uses."""

    async def status(self, job: int) -> JobStatus: ...
    async def wait(self, job: int, timeout_s: float | None) -> JobStatus: ...
    async def cancel(self, job: int) -> JobStatus: ...
    async def fetch(self, job: int, to: str) -> object: ...
    async def discard(self, job: int) -> None: ...
    def logs(self, job: int, *, task: int | None) -> AsyncIterator[LogChunk]: ...


class CallJobs:
    def __init__(
        self, client: JobClient, connection: Connection, draft: Draft, pickling: CallPickler
    ) -> None:
        self.pickling = pickling
        self._modules = OwnModules()
        self._client = client
        self._connection = connection
        self._draft = draft
        self._spec: JobSpec | None = None
        self._has_submitted = False
        self._packing = asyncio.Lock()
        self._uploads = asyncio.Semaphore(_MAX_UPLOADS)

    async def run(
        self,
        name: str,
        batches: Batches,
        first_call: int,
        *,
        stops_at_failure: bool = False,
        timeout_s: float | None = None,
    ) -> list[CallResult]:
        """Run the batches and return each call's result, or raise with `stops_at_failure`."""
        spec = await self._upload(name, batches, first_call, stops_at_failure)
        async with self._submitted(spec) as job, self._warning_if_stuck(job):
            status = await self._client.wait(job, timeout_s)
        by_task = await self._fetch(status, len(batches))
        if stops_at_failure:
            for result in (result for results in by_task for result in results):
                if isinstance(result.error, StopIteration):  # No coroutine can raise it.
                    raise VoleryError("failed", "a call raised StopIteration") from result.error
                if result.error is not None:
                    raise result.error
        if any(len(results) < len(batch) for results, batch in zip(by_task, batches, strict=True)):
            failure = await self._failure(status)
            if stops_at_failure:
                raise failure
            for results, batch in zip(by_task, batches, strict=True):
                results += [CallResult(error=failure)] * (len(batch) - len(results))
        return [result for results in by_task for result in results]

    async def _upload(
        self, name: str, batches: Batches, first_call: int, stops_at_failure: bool
    ) -> JobSpec:
        """Upload the batches and the modules that they need, and return the job that calls them."""
        store = await StoreLink.over(self._connection)
        async with self._packing:
            spec = self._spec = self._spec or await Packer(store, None).pack(self._draft)
            modules = await off_loop(self._modules.archives, self.pickling.modules)
        manifest = formats.Manifest(
            format=formats.FORMAT,
            python=formats.PYTHON,
            path=import_path(self._draft.base if spec.files else None),
            stops_at_failure=stops_at_failure,
            first_calls=list(itertools.accumulate(map(len, batches[:-1]), initial=first_call)),
            modules=list(modules),
            has_sent_files=spec.brings_files,
            has_retries=spec.retries > 0,
        )
        async with self._uploads:
            with tempfile.TemporaryDirectory(prefix="volery-calls-") as temporary:
                folder = Path(temporary)
                await off_loop(write_batches, folder, batches, manifest, modules)
                digest = await upload_folder(store, folder)
        fields = {
            "name": spec.name or name,
            "calls": digest,
            "array": f"0-{len(batches) - 1}" if len(batches) > 1 else None,
            "max_fails": 0 if stops_at_failure and len(batches) > 1 else None,
        }
        return Draft.from_here(spec.model_copy(update={"key": None}), fields).spec

    @contextlib.asynccontextmanager
    async def _submitted(self, spec: JobSpec) -> AsyncIterator[int]:
        """Submit a job and yield its id. Cancel the job if the caller fails or is cancelled."""
        submitting = asyncio.ensure_future(submit_spec(self._connection, spec))
        try:
            yield (await asyncio.shield(submitting)).id
        except BaseException:
            with contextlib.suppress(VoleryError):
                await self._client.cancel((await submitting).id)
            raise

    @contextlib.asynccontextmanager
    async def _warning_if_stuck(self, job: int) -> AsyncIterator[None]:
        """Warn if the first job stays queued, or if any job's results wait for the store.

        Later jobs are expected to queue behind the earlier ones, so they cause no such warning.
        """

        async def explain() -> None:
            for checks in itertools.count():
                await asyncio.sleep(_EXPLAIN_AFTER_S if is_first and not checks else _RECHECK_S)
                with contextlib.suppress(VoleryError):
                    status = await self._client.status(job)
                    if is_first and not checks and status.state is JobState.QUEUED:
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

    async def _fetch(self, job: JobStatus, tasks: int) -> list[list[CallResult]]:
        """Return each task's results, and discard the stored copy unless the calls left files."""

        def read(folder: Path) -> tuple[list[list[CallResult]], bool]:
            folders = {f"task {n} of job {job.id}": folder / str(n) for n in range(tasks)}
            folders = folders if tasks > 1 else {f"job {job.id}": folder}
            names = (name for it in folders.values() if it.exists() for name in os.listdir(it))
            has_files = any(name != formats.OUTCOMES for name in names)
            return [read_results(path, where) for where, path in folders.items()], has_files

        with tempfile.TemporaryDirectory(prefix="volery-answers-") as folder:
            await self._client.fetch(job.id, folder)
            by_task, has_files = await off_loop(read, Path(folder))
        if job.state is JobState.COMPLETED and not job.is_plain_exit:
            notices.log.warning("job %d completed: %s", job.id, job.reason)
        if has_files:
            notices.log.warning("the calls left files; `volery fetch %d` copies them", job.id)
        else:
            with contextlib.suppress(VoleryError):  # If this fails, the results expire later.
                await self._client.discard(job.id)
        return by_task

    async def _failure(self, job: JobStatus) -> VoleryError:
        """Build the error for calls with no outcome, from the job's reason and a task's stderr."""
        message = f"job {job.id} {job.state}: {job.reason}"
        if job.state is JobState.COMPLETED:
            return VoleryError("not_found", f"the results of job {job.id} are no longer stored")
        if job.state is JobState.FAILED:
            task = job.failures[0].first[0].task if job.failures else 0
            tail = b""
            with contextlib.suppress(VoleryError):
                async for chunk in self._client.logs(job.id, task=task):
                    if chunk.stream == "stderr":
                        tail = (tail + chunk.data)[-_STDERR_TAIL_BYTES:]
            message = f"{message}\n{tail.decode(errors='replace')}".rstrip()
        return VoleryError("failed", message)


def name_of(function: object) -> str:
    """Return a job name for a function, or for the function inside a `functools.partial`."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))[:64] or "function"
