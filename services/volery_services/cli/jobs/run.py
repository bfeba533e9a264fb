"""`volery run`: runs a job in the foreground, on a temporary cluster if none is configured."""

import asyncio
import contextlib
import os
import signal
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from volery.client.asynchronous import AsyncClient, connection_of
from volery.draft import Draft, Packer, submit_spec
from volery.errors import VoleryError
from volery.files.link import StoreLink
from volery.messages import api, verbs
from volery.messages.features import Feature
from volery.messages.spec import JobSpec
from volery.messages.status import JobState, JobStatus, LogChunk
from volery.runtime.processes import stop_signals
from volery.transport.home import CLIENT_CREDENTIAL, credential_file
from volery_services.cli.jobs import console, stdin
from volery_services.cli.jobs.files import fetch_to_new_folder, progress_bar
from volery_services.cli.jobs.job_terminal import use_terminal
from volery_services.cli.jobs.output import LineLabeller, missing_output_error, write
from volery_services.cli.jobs.reruns import RerunFilter
from volery_services.cli.terminal import say

_EXPLAIN_EVERY_S = 2.0


def run_in_foreground(fields: dict[str, Any], label: bool) -> int:
    """Submit the job, stream its output, fetch its results, and return our exit code."""
    draft = Draft.of(fields)
    if draft.spec.pty:
        console.keep_stdin_open()
    lists = fields.get("each_line"), fields.get("each_row")
    has_no_input = draft.spec.service or draft.spec.pty or any(map(_is_our_stdin, lists))
    # If stdin is closed, the event loop would reuse descriptor 0, so look at it before that.
    source = None if has_no_input else stdin.open_stdin()
    with contextlib.closing(source) if source else contextlib.nullcontext():
        return asyncio.run(_run(draft, source, label))


async def _run(draft: Draft, source: stdin.Input | None, label: bool) -> int:
    async with _cluster_for(draft.spec) as credential, AsyncClient(credential) as client:
        # Upload before handling signals, since there is no job to cancel yet.
        with progress_bar() as progress:
            packer = Packer(await StoreLink.over(connection_of(client)), progress)
            spec = await packer.pack(draft)
        forwards_input = source is not None and await _can_forward_input(client, source)
        earlier = await client.jobs(limit=1) if spec.key else []
        stopped = _first_stop_signal()  # Before the submit, so that no job is left behind.
        attached = {"stdin": forwards_input, "whole_output": True}
        spec = await packer.pack(Draft.from_here(spec, attached))
        job = (submitted := await submit_spec(connection_of(client), spec)).id
        if submitted.warning:
            say(f"job {job}: {submitted.warning}")
        if earlier and job <= earlier[0].id:
            say(f"this key was used for job {job}, so that job is shown, and no new one is made")
        reporter = _StatusReporter(spec, submitted.warning or "")
        async with asyncio.TaskGroup() as group:
            helpers = [
                group.create_task(_cancel_when(stopped, client, job)),
                group.create_task(reporter.follow(client, job)),
            ]
            if source and forwards_input:
                helpers.append(group.create_task(stdin.forward(source, connection_of(client), job)))
            is_one_process = not (spec.is_array or spec.service or spec.rank_count > 1)
            output_error = None
            if spec.pty:
                await _use_terminal_until(stopped, client, job)
            else:
                output_error = await _print_output(client, job, label, is_one_process)
            status = await client.wait(job)
            received = stopped.result() if stopped.done() else None
            for task in helpers:
                task.cancel()
        _restore_signals()
        if source:
            source.consume(max((attempt.input_bytes for attempt in status.attempts), default=0))
        reporter.report(status)
        await fetch_to_new_folder(client, job)
    if source and not forwards_input and (first := source.chunk_at(0)) and first.data:
        cause = "no node's agent is new enough to pass it on"
        raise VoleryError("failed", f"job {job} ran without the input that came later: {cause}")
    if status.state is JobState.COMPLETED:
        if output_error:
            raise output_error
        return 0
    return 128 + received if received else status.exit_code or 1


async def _can_forward_input(client: AsyncClient, source: stdin.Input) -> bool:
    """Return whether to forward stdin, which restricts the job to agents that support it.

    A pipe with nothing in it yet, as under ssh, must not keep a plain job off a cluster of old
    agents.
    """
    if source.chunk_at(0):
        return True
    page = await connection_of(client).ask(verbs.NODES, api.ListNodes())
    return not page.nodes or any(Feature.STDIN in node.features for node in page.nodes)


def _is_our_stdin(path: str | None) -> bool:
    try:
        return path is not None and os.path.samestat(os.stat(path), os.fstat(0))
    except OSError:
        return False


class _StatusReporter:
    """Tells the user why the job waits or how it ended, without repeating itself."""

    def __init__(self, spec: JobSpec, said: str) -> None:
        self._expects_scratch = spec.brings_files
        self._said = said

    async def follow(self, client: AsyncClient, job: int) -> None:
        while True:
            await asyncio.sleep(_EXPLAIN_EVERY_S)
            with contextlib.suppress(VoleryError):
                if not (status := await client.status(job)).state.ended:
                    self.report(status)

    def report(self, status: JobStatus) -> None:
        if status.in_scratch and not (self._expects_scratch or status.image):
            self._expects_scratch = True
            cause = "its node lacks this folder, so it started in an empty scratch folder"
            say(f"job {status.id}: {cause}; --send brings files along")
        is_waiting = status.state is JobState.QUEUED or status.waits_for_store
        if is_waiting and not status.state.ended:
            if not self._said.endswith(status.reason):
                say(f"job {status.id} is {status.state}: {status.reason}")
            self._said = status.reason
        elif status.state.ended and not status.is_plain_exit:
            say(f"job {status.id} {status.state}: {status.reason}")


def _first_stop_signal() -> asyncio.Future[int]:
    """Return a future for the first stop signal. A second one ends this process at once."""
    loop = asyncio.get_running_loop()
    first: asyncio.Future[int] = loop.create_future()

    def on_signal(number: int) -> None:
        loop.remove_signal_handler(number)
        if not first.done():
            first.set_result(number)

    for number in (*stop_signals(), signal.SIGQUIT):
        loop.add_signal_handler(number, on_signal, number)
    return first


def _restore_signals() -> None:
    for number in (*stop_signals(), signal.SIGQUIT):
        asyncio.get_running_loop().remove_signal_handler(number)


async def _cancel_when(stopped: asyncio.Future[int], client: AsyncClient, job: int) -> None:
    await stopped
    with contextlib.suppress(OSError):  # After a hang-up there is no terminal.
        say(f"cancelling job {job}")
    await client.cancel(job)


async def _use_terminal_until(stopped: asyncio.Future[int], client: AsyncClient, job: int) -> None:
    """A stop signal gives our terminal back at once, since a second one would leave it raw."""
    terminal = asyncio.create_task(use_terminal(client, job))
    stopped.add_done_callback(lambda _: terminal.cancel())
    await asyncio.wait([terminal])
    if not terminal.cancelled():
        if isinstance(terminal.exception(), OSError):  # Our terminal or our reader has gone.
            await client.cancel(job)
        terminal.result()


async def _print_output(
    client: AsyncClient, job: int, label: bool, is_one_process: bool
) -> VoleryError | None:
    """Print the job's output. Return an error if bytes were missing, or came from two attempts."""
    latest, labeller, missing = (0, 1), LineLabeller(), 0
    rerun_filter = RerunFilter(job) if is_one_process and not label else None
    last_to_print, is_repeated = None, False
    async for chunk in client.logs(job, attempt=1, follow=True):
        missing += chunk.missing_bytes
        try:
            if chunk.attempt > 1 and (chunk.task, chunk.attempt) != latest:
                if last_to_print == chunk.task and not await _has_resumed(client, job, chunk):
                    if rerun_filter:
                        rerun_filter.start_again()
                    else:
                        is_repeated = not os.isatty(1)
                say(f"output of attempt {chunk.attempt} follows")
            latest = (chunk.task, chunk.attempt)
            if chunk.stream == "stdout":
                last_to_print = chunk.task
            if rerun_filter and chunk.stream == "stdout":
                write(("stdout", data) for data in rerun_filter.take(chunk.data))
            else:
                write(labeller.take(chunk) if label else [(chunk.stream, chunk.data)])
        except OSError:  # As in a pipeline, a job whose reader has gone should end.
            await client.cancel(job)
            raise
    write(
        (("stdout", data) for data in rerun_filter.finish()) if rerun_filter else labeller.finish()
    )
    if is_repeated or (rerun_filter and rerun_filter.has_two_attempts):
        return VoleryError("failed", f"job {job} completed, but an earlier attempt is in stdout")
    return missing_output_error(job, missing) if missing else None


async def _has_resumed(client: AsyncClient, job: int, chunk: LogChunk) -> bool:
    """Return whether the chunk's attempt is known to have started from a checkpoint.

    A status lists only the latest attempts. An older one counts as not resumed, so that repeated
    output is never reported as a success.
    """
    attempts = (await client.status(job)).attempts
    return any(
        (it.task, it.attempt) == (chunk.task, chunk.attempt) and it.from_checkpoint
        for it in attempts
    )


@contextlib.asynccontextmanager
async def _cluster_for(spec: JobSpec) -> AsyncIterator[Path]:
    """Yield the credential file of the configured cluster, or of a temporary one."""
    if (configured := credential_file(CLIENT_CREDENTIAL)).exists():
        yield configured
        return
    from volery_services.cli.hosting.local import temporary_cluster

    say("no cluster is configured, so this runs on a temporary local one")
    home = Path(tempfile.mkdtemp(prefix="volery-"))
    try:
        async with temporary_cluster(home, spec):
            yield home / CLIENT_CREDENTIAL
    finally:
        _remove_except_unstored_results(home)


def _remove_except_unstored_results(home: Path) -> None:
    """Delete a temporary home, except for results that the job's reason says are still there."""
    from volery.files.unpacking import remove
    from volery_services.agent.node import unstored

    kept = set(home.glob(f"nodes/*/{unstored.FOLDER}"))
    above = {parent for path in kept for parent in path.parents if parent.is_relative_to(home)}
    for path in {home, *(path for folder in above for path in folder.iterdir())} - above - kept:
        remove(path)
