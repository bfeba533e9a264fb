"""A `concurrent.futures.Executor` whose workers are the cluster's nodes."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from volery.client.asynchronous import AsyncClient, connection_of
from volery.errors import VoleryError
from volery.functions import batching
from volery.functions.calls import Call, CallPickler
from volery.functions.jobs import CallJobs, draft_of, name_of

P = ParamSpec("P")
T = TypeVar("T")

_MAX_JOBS = 2_000
_RECOUNT_S = 10.0


class _Function(NamedTuple):
    """A function, pickled at the time when it was submitted."""

    data: bytes
    name: str
    kind: Hashable
    """A key that is equal for calls that should take about equally long."""

    @classmethod
    def of(cls, function: object, pickling: CallPickler) -> "_Function":
        if isinstance(function, _Function):
            return function
        name = name_of(function)
        code = getattr(getattr(function, "func", function), "__code__", None)
        return cls(pickling.function(function), name, code or name)


class _Pending(NamedTuple):
    future: Future[Any]
    function: _Function
    arguments: bytes


class Executor(concurrent.futures.Executor):
    """Runs calls on the cluster. `fields` are those of `Client.submit`, and apply to each batch.

    Calls wait here, where they can still be cancelled, until the cluster is about to have room.
    Then a batch of them becomes a job. `max_workers` is the most jobs at once.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        credential: str | os.PathLike[str] | None = None,
        **fields: Any,
    ) -> None:
        if max_workers is not None and max_workers < 1:
            raise VoleryError("invalid", "max_workers: must be at least 1")
        self._max_workers = max_workers
        self._draft = draft_of(fields)
        self._client = AsyncClient(credential)
        self._jobs = CallJobs(self._client, connection_of(self._client), self._draft, CallPickler())
        self._slots, self._counted_at = 1, -_RECOUNT_S
        self._lock = threading.Lock()
        """Guards the backlog and `_is_open`, which the callers' threads share with the loop's."""
        self._backlog = batching.Backlog[_Pending]()
        self._functions: dict[_Function, _Function] = {}
        """The functions seen since the last batch, so that equal ones are stored only once."""
        self._calls_sent = 0
        self._is_open = True
        self._running: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._dispatcher = self._loop.create_task(self._dispatch())
        self._finished = threading.Event()
        threading.Thread(target=self._run_loop, name="volery-executor", daemon=True).start()
        atexit.register(self._abort)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        try:
            function = _Function.of(fn, self._jobs.pickling)
            arguments = self._jobs.pickling.arguments(args, kwargs, "an argument")
        except VoleryError as error:
            future.set_exception(error)
            return future
        with self._lock:
            if not self._is_open:
                raise RuntimeError("cannot schedule new futures after shutdown")
            size = len(arguments) + (0 if function in self._functions else len(function.data))
            function = self._functions.setdefault(function, function)
            self._backlog.add(_Pending(future, function, arguments), function.kind, size)
            if len(self._backlog) == 1:
                self._in_loop(self._changed.set)
        return future

    def map(self, fn: Callable[..., T], *iterables: Iterable[Any], **options: Any) -> Iterator[T]:
        """As `concurrent.futures.Executor.map`, but pickle the function only once."""
        function = _Function.of(fn, self._jobs.pickling)
        return super().map(cast(Callable[..., T], function), *iterables, **options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_open = False
            dropped = self._backlog.clear() if cancel_futures else []
        for pending in dropped:
            pending.future.cancel()
            pending.future.set_running_or_notify_cancel()
        self._in_loop(self._changed.set)
        try:
            if wait:
                self._finished.wait()
        except KeyboardInterrupt:
            self._abort()
            raise

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self._abort()
        self.shutdown()

    def _abort(self) -> None:
        """Shut down and cancel the running jobs too, since nobody will read their results."""
        self.shutdown(wait=False, cancel_futures=True)
        self._in_loop(self._dispatcher.cancel)
        self._finished.wait()

    def _in_loop(self, action: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is already closed.
            self._loop.call_soon_threadsafe(action)

    def _run_loop(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._run_until_shutdown())
        finally:
            atexit.unregister(self._abort)
            self._finished.set()

    async def _run_until_shutdown(self) -> None:
        await asyncio.wait([self._dispatcher])
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        await self._client.close()

    async def _dispatch(self) -> None:
        """Turn waiting calls into jobs whenever there is room, until shutdown."""
        while self._is_open or self._backlog or self._running:
            await self._changed.wait()
            self._changed.clear()
            await self._count_slots()
            # Twice the slots, so that a node finds its next batch queued when it ends one.
            max_jobs = self._max_workers or min(2 * self._slots, _MAX_JOBS)
            while self._backlog and len(self._running) < max_jobs:
                with self._lock:
                    taken = self._backlog.take(min(self._slots, max_jobs))
                    self._functions.clear()
                if batch := [p for p in taken if p.future.set_running_or_notify_cancel()]:
                    self._running.add(task := asyncio.create_task(self._run(batch)))
                    task.add_done_callback(partial(self._on_end, batch))

    async def _count_slots(self) -> None:
        """Refresh the estimate of how many batches the cluster can run at once."""
        if self._backlog and time.monotonic() - self._counted_at >= _RECOUNT_S:
            with contextlib.suppress(VoleryError):  # The batches will fail too, and report it.
                self._slots = batching.slots(await self._client.nodes(), self._draft.spec)
            self._counted_at = time.monotonic()

    async def _run(self, batch: list[_Pending]) -> None:
        calls = [Call(pending.function.data, pending.arguments) for pending in batch]
        first_call, self._calls_sent = self._calls_sent, self._calls_sent + len(calls)
        answers = await self._jobs.run(batch[0].function.name, [calls], first_call)
        for (future, function, _), answer in zip(batch, answers, strict=True):
            if answer.seconds is not None:
                self._backlog.learn(function.kind, answer.seconds)
            if answer.error is None:
                future.set_result(answer.value)
            else:
                future.set_exception(answer.error)

    def _on_end(self, batch: list[_Pending], task: asyncio.Task[None]) -> None:
        self._running.remove(task)
        self._changed.set()
        aborted = VoleryError("failed", "the executor was interrupted, and cancelled its jobs")
        if (error := aborted if task.cancelled() else task.exception()) is not None:
            for pending in batch:
                if not pending.future.done():
                    pending.future.set_exception(error)
