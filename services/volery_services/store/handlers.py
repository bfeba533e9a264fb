"""Answers users' and nodes' requests about files."""

import asyncio
import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from volery.messages.verbs import Verb

from volery import limits
from volery.errors import VoleryError
from volery.files.blobs import digest_of, name_of, recycle_buffers
from volery.messages import api, files, store_queries, subjects, verbs
from volery.messages.accounting import AskStorage, Storage, UserStorage
from volery.messages.files import BlobKind, ForRank, is_small
from volery.messages.protocol import rank_key
from volery.runtime import clock
from volery.runtime.fairness import FairCapacity, sender_of
from volery.runtime.request_gate import RequestGate
from volery.runtime.requests import answering_bytes
from volery.transport.bus import Bus
from volery.units import Size
from volery.wire import Message, decode
from volery_services.store.access import AsRank, AsUser, Party
from volery_services.store.asking import ask_scheduler, gather
from volery_services.store.blob_store import Vault
from volery_services.store.catalogue import Holding
from volery_services.store.output import Output

_GRANT_S = 2.0
_CHUNKS_AT_ONCE = 32
_PAGE_BYTES = 512 * limits.KIB
_RESULT_OVERHEAD = 100
_OPENING_S = 1.5
_GONE = {
    BlobKind.SENT: "the store does not have them; this user never sent them, or they have expired",
    BlobKind.RESULTS: "the results have expired, were discarded, or had to make room",
    BlobKind.CHECKPOINT: "the store does not have it",
}

_Handler = Callable[[str, Any], Awaitable[Message | bytes]]
_Handlers = dict[Verb[Any, Any], _Handler]


class Office:
    def __init__(self, bus: Bus, vault: Vault, output: Output, gate: RequestGate) -> None:
        self._output = output
        self._gate = gate
        self._bus = bus
        self._vault = vault
        self._grants: OrderedDict[tuple[str, str], tuple[AsRank, float]] = OrderedDict()
        self._turns = asyncio.Semaphore(_CHUNKS_AT_ONCE)
        self._puts = FairCapacity(limits.OPEN_PUTS, "chunks on their way to the store")
        recycle_buffers()

    def subscriptions(self) -> Iterator[contextlib.AbstractAsyncContextManager[None]]:
        about_blobs: _Handlers = {
            verbs.KEEP: self._keep,
            verbs.PUT: self._put,
            verbs.OPEN: self._open,
            verbs.GET: self._get,
            verbs.RESULTS: self._results,
        }
        for_users: _Handlers = {
            **about_blobs,
            verbs.DISCARD: self._discard,
            verbs.STORAGE: self._storage,
        }
        for_nodes: _Handlers = {
            **about_blobs,
            verbs.PARENTS: self._parents,
            verbs.OUTCOME: self._outcome,
        }
        for verb, handle in for_users.items():
            answer = partial(self._answer, verb, handle)
            yield answering_bytes(self._bus, subjects.api("*", verb.name), answer, gate=self._gate)
        for verb, handle in for_nodes.items():
            answer = partial(self._answer, verb, handle)
            yield answering_bytes(self._bus, subjects.from_any_node(verb.name), answer)

    async def _answer(
        self, verb: Verb[Any, Any], handle: _Handler, subject: str, payload: bytes
    ) -> Message | bytes | None:
        """Silent unless it leads, since a quick refusal would beat the leader's answer."""
        if not self._vault.leads:
            return None
        if not self._vault.is_open.is_set():
            try:
                async with asyncio.timeout(_OPENING_S):
                    await self._vault.is_open.wait()
            except TimeoutError:
                raise VoleryError("unavailable", "the store is reading its list of files") from None
        return await handle(
            subject, payload if verb is verbs.PUT else decode(verb.request, payload)
        )

    async def _keep(self, subject: str, request: files.Keep) -> files.Missing:
        party, chunks, data = await self._party(subject, request), request.chunks, request.data
        if sum(size for _, size in chunks) > limits.BLOB_BYTES + limits.LISTING_BYTES:
            raise VoleryError("too_large", f"over the limit of {Size(limits.BLOB_BYTES)}")
        if is_small(chunks) != (data is not None):
            raise VoleryError("invalid", "data: it comes with a small blob, and with no other")
        if data is not None:
            _check(data, *chunks[0])
        claim = party.claim(request.kind, request.number, name_of(chunks))
        claim = claim._replace(unasked=request.unasked and claim.kind is BlobKind.RESULTS)
        if request.unasked_bytes:
            await self._vault.make_room_for_checkpoint(claim, chunks, request.unasked_bytes)
        return files.Missing(chunks=await self._vault.keep(claim, chunks, data or b""))

    async def _put(self, subject: str, payload: bytes) -> api.Done:
        line, _, data = payload.partition(b"\n")
        request = decode(files.Put, line)
        if not 0 < len(data) <= limits.CHUNK_BYTES:
            raise VoleryError("invalid", f"a chunk has from 1 to {limits.CHUNK_BYTES:,} bytes")
        self._puts.take(sender := sender_of(subject))  # A queue would hold them all in memory.
        try:
            party = await self._party(subject, request)
            _check(data, request.digest, len(data))
            await self._vault.put(party.writes, request.digest, data)
        finally:
            self._puts.leave(sender)
        return api.Done()

    async def _open(self, subject: str, request: files.Open) -> files.Contents:
        if (holding := await self._readable(subject, request)).chunks:
            chunks = [(chunk.digest, chunk.size) for chunk in holding.chunks]
            places = itertools.pairwise([0, *(chunk.sequence for chunk in holding.chunks)])
            return files.Contents(chunks=chunks, places=[b - a for a, b in places])
        data = await self._vault.read_small(holding)
        return files.Contents(chunks=[(digest_of(data), len(data))], data=data)

    async def _get(self, subject: str, request: files.Get) -> bytes:
        if request.number >= len(chunks := (await self._readable(subject, request)).chunks):
            raise VoleryError("invalid", f"number: the blob has {len(chunks):,} chunks to get")
        async with self._turns:
            return b"\n" + await self._vault.read_chunk(chunks[request.number])

    async def _results(self, subject: str, request: files.ListResults) -> files.ResultPage:
        party = await self._party(subject, request)
        if not party.may_list(request.id, request.task):
            raise VoleryError("denied", f"job {request.id} is not a parent of this task")
        first = request.cursor[0] if request.task is None else request.task
        question = store_queries.FindResults(
            user=party.user,
            job=request.id,
            task=first,
            only_this_task=request.task is not None,
            checkpoint=request.checkpoint and isinstance(party, AsUser),
        )
        found = await ask_scheduler(self._bus, question, store_queries.FoundResults)
        cursor = None if found.next_task is None else (found.next_task, 0)
        page, gone, room = [], [], _PAGE_BYTES
        for task, rank, holding in self._holdings_of(found):
            if (task, rank) < request.cursor:
                continue
            if not holding:
                gone.append(task)
            elif (room := room - _RESULT_OVERHEAD - (0 if holding.chunks else holding.size)) < 0:
                cursor = task, rank
                break
            else:
                page.append(partial(self._result, task, rank, holding))
        results = await gather(describe() for describe in page)
        results += _in_shared_folder(request.id, found)
        is_whole_job = request.task is None and not request.checkpoint
        whole_size = self._vault.catalogue.results_size[found.job_token]
        return files.ResultPage(
            results=results,
            gone=gone,
            cursor=cursor,
            has_many_tasks=found.has_many_tasks,
            total_size=whole_size if is_whole_job else sum(r.size for r in results),
        )

    def _holdings_of(
        self, found: store_queries.FoundResults
    ) -> Iterator[tuple[int, int, Holding | None]]:
        """By task and rank. None stands for a task whose results are gone."""
        find = partial(self._vault.catalogue.find, found.owner, BlobKind.RESULTS)
        for task, token in found.attempts:
            holdings = [(task, rank, find(rank_key(token, rank))) for rank in range(found.ranks)]
            yield from [held for held in holdings if held[2]] or holdings[:1]
        find = partial(self._vault.catalogue.find, found.owner, BlobKind.CHECKPOINT)
        for task, names in () if found.checkpoint_dir else found.checkpoints:
            shards = [(task, rank, find(name)) for rank, name in enumerate(names)]
            yield from shards if all(shard[2] for shard in shards) else [(task, 0, None)]

    async def _result(self, task: int, rank: int, holding: Holding) -> files.Result:
        data = None if holding.chunks else await self._vault.read_small(holding)
        name, size = holding.claim.name, holding.size
        return files.Result(task=task, rank=rank, name=name, size=size, data=data)

    async def _discard(self, subject: str, request: api.AboutJob) -> api.Done:
        user = subjects.user_of(subject)
        question = store_queries.FindResults(
            user=user, job=request.id, task=0, only_this_task=False
        )
        found = await ask_scheduler(self._bus, question, store_queries.FoundResults)
        if found.is_needed:
            cause = f"job {request.id}, or a job that depends on it, has not ended"
            raise VoleryError("conflict", cause)
        catalogue = self._vault.catalogue
        for holding in [h for h in catalogue.holdings if h.claim.job_token == found.job_token]:
            catalogue.drop(holding)
        await self._vault.remove_dead()
        return api.Done()

    async def _storage(self, subject: str, request: AskStorage) -> Storage:
        caller, used = subjects.user_of(subject), self._vault.catalogue.used
        is_admin = self._gate.is_admin(caller)
        if request.user not in (None, caller) and not is_admin:
            raise VoleryError("denied", f"only admins see what others have, and {caller} is none")
        await self._output.measure()
        everyone = {caller, *used, *self._output.users} if is_admin else {caller}
        names = sorted(
            it
            for it in ({request.user} if request.user else everyone)
            if it > (request.cursor or "")
        )
        page = names[: limits.PAGE_ITEMS]
        users = [
            UserStorage(
                user=name,
                files_bytes=used[name],
                quota_bytes=quota,
                output_bytes=self._output.size_of(name),
            )
            for name, quota in zip(page, await self._vault.quotas.of_all(page), strict=True)
        ]
        return Storage(users=users, cursor=page[-1] if len(names) > len(page) else None)

    async def _parents(self, subject: str, request: ForRank) -> files.Parents:
        return files.Parents(parents=(await self._node(subject, request)).grant.parents)

    async def _outcome(self, _subject: str, request: files.AboutTask) -> files.TaskOutcome:
        return await ask_scheduler(
            self._bus, store_queries.Completed(**dict(request)), files.TaskOutcome
        )

    async def _readable(self, subject: str, request: files.Open) -> Holding:
        """What is not for this party is refused in the same words as what does not exist."""
        party = await self._party(subject, request)
        holding = self._vault.catalogue.find(party.user, request.kind, request.name)
        if not holding and isinstance(party, AsUser) and party.is_admin:
            holding = self._vault.catalogue.find_anyones(request.kind, request.name)
        if not holding or not party.may_read(holding.claim):
            raise VoleryError("not_found", _GONE[request.kind])
        return holding

    async def _party(self, subject: str, request: ForRank) -> Party:
        if subjects.is_from_a_user(subject):
            return AsUser(user := subjects.user_of(subject), self._gate.is_admin(user))
        return await self._node(subject, request)

    async def _node(self, subject: str, request: ForRank) -> AsRank:
        """The scheduler's word holds for a moment, so that it is not asked for each chunk."""
        node, token, now = subjects.node_of(subject), request.token or "", clock.now()
        while self._grants and now - next(iter(self._grants.values()))[1] > _GRANT_S:
            self._grants.popitem(last=False)
        if known := self._grants.get(key := (node, rank_key(token, request.rank))):
            return known[0]
        question = store_queries.CheckRank(node=node, token=token, rank=request.rank)
        party = AsRank(await ask_scheduler(self._bus, question, store_queries.Grant), key[1])
        self._grants[key] = party, clock.now()
        return party


def _in_shared_folder(job: int, found: store_queries.FoundResults) -> Iterator[files.Result]:
    """The checkpoints of a job that keeps them in its `checkpoint_dir`."""
    if shared := found.checkpoint_dir:
        for task, names in found.checkpoints:
            folder = files.checkpoint_folder(shared, job, found.job_token, task)
            for rank, name in enumerate(names):
                path = f"{folder}/{name}"
                yield files.Result(task=task, rank=rank, name=name, size=0, path=path)


def _check(data: bytes, digest: str, size: int) -> None:
    if (digest_of(data), len(data)) != (digest, size):
        cause = "a chunk does not match its hash: a file changed while it was being sent"
        raise VoleryError("conflict", cause)
