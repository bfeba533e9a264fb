"""An admin's side of the directory. Each call is safe to send again, and so outlasts a failover."""

from collections.abc import Mapping

from volery import directory
from volery.connection import Connection
from volery.directory import Kind, Limits, Member, MemberPage
from volery.errors import VoleryError
from volery.wire import M, Request, build


class Administration:
    """Limits are given by name, with values as in a job: `{"memory": "64G", "cpus": None}`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def add_user(self, name: str, password_hash: str, **fields: object) -> Member:
        """With any fields of `AddUser`."""
        fields |= {"user": name, "password_hash": password_hash}
        return await self._ask("add-user", directory.AddUser, fields, Member)

    async def set_user(self, name: str, **changes: object) -> Member:
        """With any fields of `SetUser`."""
        return await self._ask("set-user", directory.SetUser, changes | {"user": name}, Member)

    async def revoke_user(self, name: str, *, unlisted: bool = False) -> Member:
        fields = {"user": name, "unlisted": unlisted}
        return await self._ask("revoke-user", directory.RevokeUser, fields, Member)

    async def set_defaults(self, limits: Mapping[str, object]) -> Limits:
        return await self._ask("set-defaults", directory.SetDefaults, {"limits": limits}, Limits)

    async def add_node(self, name: str, password_hash: str, **fields: object) -> Member:
        """With any fields of `AddNode`."""
        fields |= {"node": name, "password_hash": password_hash}
        return await self._ask("add-node", directory.AddNode, fields, Member)

    async def revoke_node(self, name: str, *, unlisted: bool = False) -> Member:
        fields = {"node": name, "unlisted": unlisted}
        return await self._ask("revoke-node", directory.RevokeNode, fields, Member)

    async def members(self, kind: Kind) -> list[Member]:
        found: list[Member] = []
        cursor = None
        while True:
            page = await self._page(kind, cursor)
            found += page.members
            if (cursor := page.cursor) is None:
                return found

    async def defaults(self) -> Limits:
        return (await self._page("user", None)).defaults

    async def _page(self, kind: Kind, cursor: str | None) -> MemberPage:
        fields = {"kind": kind, "cursor": cursor}
        return await self._ask("members", directory.ListMembers, fields, MemberPage)

    async def _ask(
        self, verb: str, model: type[Request], fields: Mapping[str, object], reply: type[M]
    ) -> M:
        limits = fields.get("limits")
        for name in limits if isinstance(limits, Mapping) else ():
            if name not in Limits.model_fields:
                known = ", ".join(Limits.model_fields)
                raise VoleryError("invalid", f"there is no limit {name!r}; there are {known}")
        request = build(model, **fields).model_dump_json(exclude_unset=True)
        return await self._connection.ask(verb, request.encode(), reply)
