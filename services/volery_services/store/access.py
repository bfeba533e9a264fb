"""Who may read and write which blobs. Pure."""

from dataclasses import dataclass

from volery.errors import VoleryError
from volery.messages.files import BlobKind, checkpoint_name
from volery.messages.store_queries import BlobOwner, Grant


@dataclass(frozen=True)
class AsUser:
    """Sends files, and reads those and what their own jobs left. An admin reads anyone's."""

    user: str
    is_admin: bool = False

    @property
    def writes(self) -> BlobOwner:
        """Stands for all that this party writes, where only the scope counts."""
        return BlobOwner(self.user, BlobKind.SENT, "")

    def claim(self, kind: BlobKind, number: int, digest: str) -> BlobOwner:
        if kind is not BlobKind.SENT:
            raise VoleryError("denied", f"only a node can store {kind}")
        return BlobOwner(self.user, kind, digest)

    def may_read(self, claim: BlobOwner) -> bool:
        return self.is_admin or claim.user == self.user

    def may_list(self, job: int, task: int | None) -> bool:
        return True  # The scheduler knows whose job it is.


@dataclass(frozen=True)
class AsRank:
    """A node, acting for one rank that is placed on it."""

    grant: Grant
    rank_key: str

    @property
    def user(self) -> str:
        return self.grant.user

    @property
    def writes(self) -> BlobOwner:
        grant = self.grant
        return BlobOwner(
            grant.user, BlobKind.RESULTS, self.rank_key, grant.job, grant.job_token, grant.task
        )

    def claim(self, kind: BlobKind, number: int, digest: str) -> BlobOwner:
        if kind is BlobKind.SENT:
            raise VoleryError("denied", "only a user can send files")
        if kind is BlobKind.RESULTS:
            return self.writes
        return self.writes._replace(kind=kind, name=checkpoint_name(self.rank_key, number, digest))

    def may_read(self, claim: BlobOwner) -> bool:
        if claim.user != self.user:
            return False
        if claim.kind is BlobKind.SENT:
            return claim.name in self.grant.sent
        if claim.kind is BlobKind.CHECKPOINT:
            return (claim.job_token, claim.task) == (self.grant.job_token, self.grant.task)
        return self.may_list(claim.job, claim.task)

    def may_list(self, job: int, task: int | None) -> bool:
        is_own = task == self.grant.task
        return any(p.id == job and (is_own or bool(p.version)) for p in self.grant.parents)


Party = AsUser | AsRank
