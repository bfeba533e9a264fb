"""`volery run`: a job in the foreground, on a temporary cluster if there is no other."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from volery.client import AsyncClient, connection_of
from volery.draft import Draft, Packer
from volery.errors import VoleryError
from volery.home import CLIENT_CREDENTIAL, credential_file
from volery.runtime.processes import stop_signals
from volery.spec import JobSpec
from volery.status import JobState
from volery_services.cli.files import bring_back, progress_bar
from volery_services.cli.output import Labels, write
from volery_services.cli.terminal import say

_EXPLAIN_EVERY_S = 2.0


def run_in_foreground(fields: dict[str, Any], label: bool) -> int:
    """Return the exit code for the command."""
    return asyncio.run(_run(fields, label))


async def _run(fields: dict[str, Any], label: bool) -> int:
    draft = Draft.of(fields)
    async with _cluster_for(draft.spec) as credential, AsyncClient(credential) as client:
        # The upload comes first and alone, since a signal during it need only end us.
        with progress_bar() as progress:
            spec = await Packer(await connection_of(client).store(), progress).pack(draft)
        earlier = await client.jobs(limit=1) if spec.key else []
        stopped = _first_stop_signal()  # Before the submit, so that no job is left behind.
        job = await client.submit(spec)
        if earlier and job <= earlier[0].id:
            say(f"this key was used for job {job}, so that job is shown, and no new one is made")
        async with asyncio.TaskGroup() as group:
            aside = [
                group.create_task(_cancel_when(stopped, client, job)),
                group.create_task(_explain_waiting(client, job)),
            ]
            await _stream(client, job, label)
            status = await client.wait(job)
            received = stopped.result() if stopped.done() else None
            for task in aside:
                task.cancel()
        _restore_signals()
        has_completed = status.state is JobState.COMPLETED
        if not has_completed and status.reason != f"exited with code {status.exit_code}":
            say(f"job {job} {status.state}: {status.reason}")
        await bring_back(client, job)
    if has_completed:
        return 0
    return 128 + received if received else status.exit_code or 1


def _first_stop_signal() -> asyncio.Future[int]:
    """A second signal has its usual effect, and ends us without waiting."""
    loop = asyncio.get_running_loop()
    first: asyncio.Future[int] = loop.create_future()

    def on_signal(number: int) -> None:
        loop.remove_signal_handler(number)
        if not first.done():
            first.set_result(number)

    for number in stop_signals():
        loop.add_signal_handler(number, on_signal, number)
    return first


def _restore_signals() -> None:
    for number in stop_signals():
        asyncio.get_running_loop().remove_signal_handler(number)


async def _cancel_when(stopped: asyncio.Future[int], client: AsyncClient, job: int) -> None:
    await stopped
    with contextlib.suppress(OSError):  # After a hang-up there is no terminal.
        say(f"cancelling job {job}")
    await client.cancel(job)


async def _stream(client: AsyncClient, job: int, label: bool) -> None:
    latest, labels = (0, 1), Labels()
    async for chunk in client.logs(job, attempt=1, follow=True):
        try:
            if chunk.attempt > 1 and (chunk.task, chunk.attempt) != latest:
                say(f"output of attempt {chunk.attempt} follows")
            latest = (chunk.task, chunk.attempt)
            write(labels.take(chunk) if label else [(chunk.stream, chunk.data)])
        except OSError:  # As in a pipeline, a job whose reader has gone should end.
            await client.cancel(job)
            raise
    write(labels.finish())


async def _explain_waiting(client: AsyncClient, job: int) -> None:
    said = ""
    while True:
        await asyncio.sleep(_EXPLAIN_EVERY_S)
        with contextlib.suppress(VoleryError):
            status = await client.status(job)
            if status.state is JobState.QUEUED and status.reason != said:
                say(f"job {job} is queued: {(said := status.reason)}")


@contextlib.asynccontextmanager
async def _cluster_for(spec: JobSpec) -> AsyncIterator[Path]:
    """Give the credential file of the cluster to use."""
    if (configured := credential_file(CLIENT_CREDENTIAL)).exists():
        yield configured
        return
    from volery_services.cli.local import temporary_cluster

    say("no cluster is configured, so this runs on a temporary local one")
    with tempfile.TemporaryDirectory(prefix="volery-") as home:
        async with temporary_cluster(Path(home), spec):
            yield Path(home) / CLIENT_CREDENTIAL
