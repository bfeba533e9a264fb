"""An admin's side of the directory. Each call is safe to send again, and so outlasts a failover."""

from collections.abc import Mapping

from volery.errors import VoleryError
from volery.messages import verbs
from volery.messages.directory import Limits, ListMembers, Member, MemberKind
from volery.messages.verbs import Q, Verb
from volery.transport.connection import Connection
from volery.wire import M, build


class Administration:
    """Limits are given by name, with values as in a job: `{"memory": "64G", "cpus": None}`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def add_user(self, name: str, password_hash: str, **fields: object) -> Member:
        """With any fields of `AddUser`."""
        fields |= {"user": name, "password_hash": password_hash}
        return await self._ask(verbs.ADD_USER, fields)

    async def set_user(self, name: str, **changes: object) -> Member:
        """With any fields of `SetUser`."""
        return await self._ask(verbs.SET_USER, changes | {"user": name})

    async def revoke_user(self, name: str, *, unlisted: bool = False) -> Member:
        fields = {"user": name, "unlisted": unlisted}
        return await self._ask(verbs.REVOKE_USER, fields)

    async def set_defaults(self, limits: Mapping[str, object]) -> Limits:
        return await self._ask(verbs.SET_DEFAULTS, {"limits": limits})

    async def add_node(self, name: str, password_hash: str, **fields: object) -> Member:
        """With any fields of `AddNode`."""
        fields |= {"node": name, "password_hash": password_hash}
        return await self._ask(verbs.ADD_NODE, fields)

    async def revoke_node(self, name: str, *, unlisted: bool = False) -> Member:
        fields = {"node": name, "unlisted": unlisted}
        return await self._ask(verbs.REVOKE_NODE, fields)

    async def members(self, kind: MemberKind) -> list[Member]:
        pages = self._connection.pages(verbs.MEMBERS, ListMembers(kind=kind))
        return [member async for page in pages for member in page.members]

    async def defaults(self) -> Limits:
        return (await self._connection.ask(verbs.MEMBERS, ListMembers(kind="user"))).defaults

    async def _ask(self, verb: Verb[Q, M], fields: Mapping[str, object]) -> M:
        limits = fields.get("limits")
        for name in limits if isinstance(limits, Mapping) else ():
            if name not in Limits.model_fields:
                known = ", ".join(Limits.model_fields)
                raise VoleryError("invalid", f"there is no limit {name!r}; there are {known}")
        request = build(verb.request, **fields).model_dump_json(exclude_unset=True)
        return await self._connection.ask(verb, request.encode())
