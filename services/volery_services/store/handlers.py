"""Subscribes to the verbs about files, and answers those about results and storage."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from volery import limits
from volery.errors import VoleryError
from volery.messages import api, files, store_queries, subjects, verbs
from volery.messages.accounting import AskStorage, Storage, UserStorage
from volery.messages.files import BlobKind, ForRank
from volery.messages.protocol import rank_key
from volery.messages.store_queries import BlobOwner
from volery.messages.verbs import Verb
from volery.runtime.request_gate import RequestGate
from volery.runtime.requests import answering_bytes
from volery.runtime.streams import gather
from volery.transport.bus import Bus
from volery.wire import Message, decode
from volery_services.store import contents, task_files
from volery_services.store.access import UserAccess
from volery_services.store.blob_store import BlobStore
from volery_services.store.callers import NOT_FOUND, Callers
from volery_services.store.catalogue import StoredBlob
from volery_services.store.contents import BlobReader, Listing
from volery_services.store.index import key_of_scope
from volery_services.store.loading import wait_briefly
from volery_services.store.output import OutputStore
from volery_services.store.pieces import PieceServer
from volery_services.store.scheduler_client import AnswerCache, ask_scheduler
from volery_services.store.transfers import TransferHandlers

_PAGE_BYTES = 512 * limits.KIB
_RESULT_OVERHEAD = 100

_Handler = Callable[[str, Any], Awaitable[Message | bytes]]
_Handlers = dict[Verb[Any, Any], _Handler]


class BlobHandlers:
    """Serves the file verbs for one term of leadership, and checks each caller's access."""

    def __init__(self, bus: Bus, store: BlobStore, output: OutputStore, gate: RequestGate) -> None:
        self._output = output
        self._gate = gate
        self._bus = bus
        self._store = store
        self._callers = Callers(bus, store, gate)
        self._transfers = TransferHandlers(store, self._callers)
        self._listings = AnswerCache[Listing]()

    def subscriptions(
        self, pieces: PieceServer
    ) -> Iterator[contextlib.AbstractAsyncContextManager[None]]:
        about_blobs: _Handlers = {
            verbs.KEEP: self._transfers.keep,
            verbs.PUT: self._transfers.put,
            verbs.OPEN: self._transfers.open,
            verbs.GET: self._transfers.get,
            verbs.ROUTE: self._transfers.route,
            verbs.SIGN_PUT: self._transfers.sign_put,
            verbs.PUT_DONE: self._transfers.put_done,
            verbs.SIGN_GET: self._transfers.sign_get,
            verbs.RESULTS: self._results,
        }
        for_users: _Handlers = {
            verbs.READ: self._read,
            verbs.READ_EACH: self._read_each,
            verbs.DISCARD: self._discard,
            verbs.STORAGE: self._storage,
        }
        for_nodes: _Handlers = {verbs.PARENTS: self._parents, verbs.OUTCOME: self._outcome}
        for verb, handle in (about_blobs | for_users).items():
            answer = pieces.around(partial(self._answer, verb, handle))
            yield answering_bytes(self._bus, subjects.api("*", verb.name), answer, gate=self._gate)
        for verb, handle in (about_blobs | for_nodes).items():
            answer = pieces.around(partial(self._answer, verb, handle))
            yield answering_bytes(self._bus, subjects.from_any_node(verb.name), answer)

    async def _answer(
        self, verb: Verb[Any, Any], handle: _Handler, subject: str, payload: bytes
    ) -> Message | bytes | None:
        # Only the leader replies, since a standby's quick refusal would arrive before its answer.
        if not self._store.leads:
            return None
        await wait_briefly(self._store.is_open, "unavailable")
        request = payload if verb is verbs.PUT else decode(verb.request, payload)
        return await handle(subject, request)

    async def _results(self, subject: str, request: files.ListResults) -> files.ResultPage:
        access = await self._callers.access_of(subject, request)
        if not access.may_list(request.id, request.task):
            raise VoleryError("denied", f"job {request.id} is not a parent of this task")
        first = request.cursor[0] if request.task is None else request.task
        question = store_queries.FindResults(
            user=access.user,
            job=request.id,
            task=first,
            only_this_task=request.task is not None,
            checkpoint=request.checkpoint and isinstance(access, UserAccess),
        )
        found = await self._find(question)
        cursor = None if found.next_task is None else (found.next_task, 0)
        page, gone, room = [], [], _PAGE_BYTES
        for task, rank, blob in self._blobs_of(found):
            if (task, rank) < request.cursor:
                continue
            if not blob:
                gone.append(task)
            elif (room := room - _RESULT_OVERHEAD - (0 if blob.chunks else blob.size)) < 0:
                cursor = task, rank
                break
            else:
                page.append(partial(self._result, task, rank, blob))
        results = await gather(describe() for describe in page)
        results += _in_shared_folder(request.id, found)
        is_whole_job = request.task is None and not request.checkpoint
        whole_size = self._store.catalogue.results_size[found.job_token]
        return files.ResultPage(
            results=results,
            gone=gone,
            cursor=cursor,
            has_many_tasks=found.has_many_tasks,
            total_size=whole_size if is_whole_job else sum(r.size for r in results),
        )

    async def _find(self, question: store_queries.FindResults) -> store_queries.FoundResults:
        """Ask the scheduler which blobs are meant, and make sure that the catalogue has them."""
        found = await ask_scheduler(self._bus, question, store_queries.FoundResults)
        tasks = (task for task, _ in (*found.attempts, *found.checkpoints))
        owner = BlobOwner(found.owner, BlobKind.RESULTS, "", question.job, found.job_token)
        await self._store.loader.read_for(key_of_scope(owner._replace(task=it)) for it in tasks)
        return found

    def _blobs_of(self, found: store_queries.FoundResults) -> Iterator[task_files.RankResults]:
        find = partial(self._store.catalogue.find, found.owner, BlobKind.RESULTS)
        for task, token in found.attempts:
            blobs = [(task, rank, find(rank_key(token, rank))) for rank in range(found.ranks)]
            yield from [each for each in blobs if each[2]] or blobs[:1]
        find = partial(self._store.catalogue.find, found.owner, BlobKind.CHECKPOINT)
        for task, names in () if found.checkpoint_dir else found.checkpoints:
            shards = [(task, rank, find(name)) for rank, name in enumerate(names)]
            yield from shards if all(shard[2] for shard in shards) else [(task, 0, None)]

    async def _result(self, task: int, rank: int, blob: StoredBlob) -> files.Result:
        data = None if blob.chunks else await self._store.read_small(blob)
        name, size = blob.owner.name, blob.size
        return files.Result(task=task, rank=rank, name=name, size=size, data=data)

    async def _read(self, subject: str, request: files.ReadResult) -> files.ResultContents:
        user, job, task = subjects.user_of(subject), request.id, request.task
        question = store_queries.FindResults(user=user, job=job, task=task, only_this_task=True)
        found = await self._find(question)
        if not found.attempts:
            remedy = "a task's come once it has ended, if it wrote any"
            raise VoleryError("not_found", f"task {task} of job {job} has no results; {remedy}")
        name = rank_key(attempt := found.attempts[0][1], request.rank)
        if not (blob := self._store.catalogue.find(found.owner, BlobKind.RESULTS, name)):
            other = f"rank {request.rank} left no results, or " * (
                found.ranks > 1 or request.rank > 0
            )
            raise VoleryError("not_found", other + NOT_FOUND[BlobKind.RESULTS])
        reader = await self._open_results(blob)
        listing = await self._listings.get(blob.sequence, reader.listing)
        return await contents.read_page(reader, listing, request, attempt)

    async def _read_each(self, subject: str, request: files.ReadEach) -> files.TaskFilePage:
        user, first = subjects.user_of(subject), request.cursor[0]
        question = store_queries.FindResults(
            user=user, job=request.id, task=first, only_this_task=False
        )
        found = await self._find(question)
        results = [each for each in self._blobs_of(found) if each[:2] >= request.cursor]
        page = await task_files.read_page(results, request.file, self._open_results)
        if page.cursor or found.next_task is None:
            return page
        return files.TaskFilePage(files=page.files, cursor=(found.next_task, 0))

    async def _open_results(self, blob: StoredBlob | None) -> BlobReader:
        if not blob:
            raise VoleryError("not_found", NOT_FOUND[BlobKind.RESULTS])
        small = None if blob.chunks else await self._store.read_small(blob)
        return self._transfers.reader(blob, small)

    async def _discard(self, subject: str, request: api.AboutJob) -> api.Done:
        await wait_briefly(self._store.loader.is_done, "rate_limited")
        question = store_queries.Discarding(user=subjects.user_of(subject), job=request.id)
        found = await ask_scheduler(self._bus, question, store_queries.FoundJob)
        catalogue = self._store.catalogue
        for blob in [b for b in catalogue.blobs if b.owner.job_token == found.token]:
            catalogue.drop(blob)
        await self._store.retention.remove_dead()
        return api.Done()

    async def _storage(self, subject: str, request: AskStorage) -> Storage:
        caller, used = subjects.user_of(subject), self._store.catalogue.used
        is_admin = self._gate.is_admin(caller)
        if request.user not in (None, caller) and not is_admin:
            raise VoleryError("denied", "only an admin may see the storage of other users")
        await wait_briefly(self._store.loader.is_done, "unavailable")
        await self._output.measure()
        everyone = {caller, *used, *self._output.users} if is_admin else {caller}
        wanted = {request.user} if request.user else everyone
        names = sorted(name for name in wanted if name > (request.cursor or ""))
        page = names[: limits.PAGE_ITEMS]
        users = [
            UserStorage(
                user=name,
                files_bytes=used[name],
                quota_bytes=quota.own,
                output_bytes=self._output.size_of(name),
            )
            for name, quota in zip(page, await self._store.retention.quotas_of(page), strict=True)
        ]
        return Storage(users=users, cursor=page[-1] if len(names) > len(page) else None)

    async def _parents(self, subject: str, request: ForRank) -> files.Parents:
        return files.Parents(
            parents=(await self._callers.rank_access(subject, request)).grant.parents
        )

    async def _outcome(self, _subject: str, request: files.AboutTask) -> files.TaskOutcome:
        question = store_queries.Completed(**dict(request))
        return await ask_scheduler(self._bus, question, files.TaskOutcome)


def _in_shared_folder(job: int, found: store_queries.FoundResults) -> Iterator[files.Result]:
    """Yield the paths of the checkpoints of a job that keeps them in its `checkpoint_dir`."""
    if shared := found.checkpoint_dir:
        for task, names in found.checkpoints:
            folder = files.checkpoint_folder(shared, job, found.job_token, task)
            for rank, name in enumerate(names):
                path = f"{folder}/{name}"
                yield files.Result(task=task, rank=rank, name=name, size=0, path=path)
