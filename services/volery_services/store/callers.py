"""Works out who sends a request about files, and finds the blobs that the sender may read."""

from functools import partial

from volery.errors import VoleryError
from volery.messages import files, store_queries, subjects
from volery.messages.files import BlobKind, ForRank
from volery.messages.protocol import rank_key
from volery.messages.store_queries import BlobOwner
from volery.runtime.request_gate import RequestGate
from volery.transport.bus import Bus
from volery_services.store.access import Access, RankAccess, UserAccess
from volery_services.store.blob_store import BlobStore
from volery_services.store.catalogue import StoredBlob
from volery_services.store.index import key_of_name, key_of_scope
from volery_services.store.scheduler_client import AnswerCache, ask_scheduler, check_rank

NOT_FOUND = {
    BlobKind.SENT: "the store does not have them; this user never sent them, or they have expired",
    BlobKind.RESULTS: "the results have expired, were discarded, or had to make room",
    BlobKind.CHECKPOINT: "the store does not have it",
}


class Callers:
    def __init__(self, bus: Bus, store: BlobStore, gate: RequestGate) -> None:
        self._bus = bus
        self._store = store
        self._gate = gate
        self._grants = AnswerCache[store_queries.Grant]()
        self._shared = AnswerCache[store_queries.FoundJob]()

    async def writer(self, subject: str, request: ForRank) -> Access:
        """Return the sender's rights, once the catalogue has all that the sender could add to."""
        access = await self.access_of(subject, request)
        await self._store.loader.read_for([key_of_scope(access.write_owner)])
        return access

    async def readable(self, subject: str, request: files.Open) -> StoredBlob:
        """Return the requested blob. A forbidden blob gets the same error as a missing one."""
        access = await self.access_of(subject, request)
        await self._store.loader.read_for([key_of_name(request.kind, request.name)])
        blob = self._store.catalogue.find(access.user, request.kind, request.name)
        if not blob and isinstance(access, UserAccess):
            blob = self._store.catalogue.find_for_any_user(request.kind, request.name)
        if blob and (access.may_read(blob.owner) or await self._is_shared_with(access, blob.owner)):
            return blob
        raise VoleryError("not_found", NOT_FOUND[request.kind])

    async def _is_shared_with(self, access: Access, owner: BlobOwner) -> bool:
        """Return whether the blob was written by a job that the user's team lets them read."""
        if not isinstance(access, UserAccess) or owner.kind is BlobKind.SENT:
            return False
        question = store_queries.FindJob(user=access.user, job=owner.job, to_read=True)
        ask = partial(ask_scheduler, self._bus, question, store_queries.FoundJob)
        try:
            return (await self._shared.get((access.user, owner.job), ask)).token == owner.job_token
        except VoleryError as error:
            if error.code in ("denied", "not_found"):
                return False
            raise

    async def access_of(self, subject: str, request: ForRank) -> Access:
        if subjects.is_from_a_user(subject):
            return UserAccess(user := subjects.user_of(subject), self._gate.is_admin(user))
        return await self.rank_access(subject, request)

    async def rank_access(self, subject: str, request: ForRank) -> RankAccess:
        node, token, rank = subjects.node_of(subject), request.token or "", request.rank
        ask = partial(check_rank, self._bus, node, token, rank)
        return RankAccess(await self._grants.get((node, token, rank), ask), rank_key(token, rank))
