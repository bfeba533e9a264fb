"""The commands that add and revoke users and nodes."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from volery.client.blocking import Client
from volery.errors import VoleryError
from volery.messages import subjects
from volery.messages.directory import Limits, Member
from volery.transport.connection import Connection
from volery.transport.home import CLIENT_CREDENTIAL, Credential, credential_file
from volery_services.cli.admin.handover import Handover
from volery_services.cli.admin.setup import Url
from volery_services.cli.flags import named_as_flags, pairs
from volery_services.cli.terminal import JsonFlag, print_json, print_table, say
from volery_services.cli.watch.usage import storage_cells, storage_or_nothing

if TYPE_CHECKING:
    from volery.client.administration import Administration

app = typer.Typer()
app.add_typer(user := typer.Typer(help="Who may send jobs.", no_args_is_help=True), name="user")
app.add_typer(node := typer.Typer(help="Which nodes may join.", no_args_is_help=True), name="node")

T = TypeVar("T")

Name = Annotated[str, typer.Argument(metavar="NAME")]
Account = Annotated[
    str | None, typer.Option(metavar="NAME|UID[:GID]", help="The Unix account of their jobs.")
]
Limit = Annotated[
    list[str] | None,
    typer.Option(metavar="K=V", help=f"One of {', '.join(Limits.model_fields)}. Repeatable."),
]
To = Annotated[
    Path | None,
    typer.Option(metavar="FILE|DIR", help="Write it there, or as NAME.json in a folder."),
]
Unlisted = Annotated[
    bool, typer.Option("--unlisted", help="Even if the log has lost the name, as in a restore.")
]

_PATIENCE_S = 20
_FLAGS = ("account", "host")


@app.command()
def whoami(as_json: JsonFlag = False) -> None:
    """Your name on the cluster, your limits, and the storage that you use."""
    with Client() as client:
        me = client.whoami()
    storage = next(iter(storage_or_nothing(me.name)), None)
    if as_json:
        print_json(me.model_dump(mode="json") | {"storage": storage})
    else:
        row = (me.name, _role(me.admin), me.account or "-", _spelt(me.limits))
        header = ("NAME", "ROLE", "ACCOUNT", "LIMITS", "FILES", "QUOTA", "OUTPUT")
        print_table(header, [row + storage_cells(storage)])


@user.command("add")
def add_user(
    name: Name,
    admin: Annotated[bool, typer.Option("--admin", help="May do anything.")] = False,
    account: Account = None,
    limit: Limit = None,
    inherit: Annotated[
        bool, typer.Option("--inherit", help="Take over the jobs kept under this name.")
    ] = False,
    url: Url = None,
    to: To = None,
) -> None:
    """Let a user in, and print the credential for their `volery connect`."""
    fields = {"admin": admin, "account": account, "limits": _limits(limit), "inherit": inherit}
    _admit({name: name}, url, to, lambda a, name, hashed: a.add_user(name, hashed, **fields))


@user.command("set")
def set_user(
    name: Name,
    admin: Annotated[bool | None, typer.Option(help="May do anything.")] = None,
    account: Account = None,
    limit: Limit = None,
    new_password: Annotated[
        bool, typer.Option("--new-password", help="Print a new credential, and end the old one.")
    ] = False,
    url: Url = None,
    to: To = None,
) -> None:
    """Change a user. `--limit K=default` and `--account default` undo a choice."""
    changes: dict[str, object] = {"limits": _limits(limit)}
    if admin is not None:
        changes["admin"] = admin
    if account is not None:
        changes["account"] = None if account == "default" else account
    if new_password:
        _admit(
            {name: name},
            url,
            to,
            lambda a, name, hashed: a.set_user(name, password_hash=hashed, **changes),
        )
    elif url or to:
        raise VoleryError("invalid", f"--{'url' if url else 'to'} needs --new-password")
    else:
        _print_users([_as_admin(lambda a: a.set_user(name, **changes))])


@user.command()
def defaults(limit: Limit = None, as_json: JsonFlag = False) -> None:
    """Show or change the limits of users who have none of their own. `K=none` lifts one."""
    changes = _limits(limit, unset="none")
    limits = _as_admin(lambda a: a.set_defaults(changes) if limit else a.defaults())
    if as_json:
        print_json(limits)
    else:
        print(_spelt(limits))


@user.command("revoke")
def revoke_user(name: Name, unlisted: Unlisted = False) -> None:
    """Disconnect a user for good, and cancel their jobs."""
    _as_admin(lambda a: a.revoke_user(name, unlisted=unlisted))
    say(f"user {name} is revoked")


@user.command("list")
def list_users(as_json: JsonFlag = False) -> None:
    """The users, with their own limits."""
    members = _as_admin(lambda a: a.members("user"))
    if as_json:
        print_json(members)
    else:
        _print_users(members)


@node.command("add")
def add_nodes(
    names: Annotated[list[str], typer.Argument(metavar="NAME...")],
    host: Annotated[str | None, typer.Option(help="Needed for several nodes on one host.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Give a node a new password, and end the old one.")
    ] = False,
    url: Url = None,
    to: To = None,
) -> None:
    """Let nodes in, and print the file for each one's `volery join`."""
    logins = {name: subjects.login_of_node(name) for name in names}
    _admit(logins, url, to, lambda a, n, hashed: a.add_node(n, hashed, host=host, replace=replace))


@node.command("revoke")
def revoke_node(name: Name, unlisted: Unlisted = False) -> None:
    """Disconnect a node for good. Its work moves as a failed node's does."""
    _as_admin(lambda a: a.revoke_node(name, unlisted=unlisted))
    say(f"node {name} is revoked")


@node.command("list")
def list_nodes(as_json: JsonFlag = False) -> None:
    """The nodes that have a credential of their own. `volery nodes` shows those that run."""
    members = _as_admin(lambda a: a.members("node"))
    if as_json:
        print_json(members)
    else:
        rows = ((m.name, m.host or "-", "revoked" if m.revoked_at else "live") for m in members)
        print_table(("NAME", "HOST", "CREDENTIAL"), rows)


def _admit(
    logins: Mapping[str, str],
    url: str | None,
    to: Path | None,
    record: Callable[["Administration", str, str], Awaitable[Member]],
) -> None:
    """Give each name a new password. The scheduler gets only its hash."""
    from volery_services.bus.passwords import hashed, new_password

    handover = Handover(_own_credential(), url, to, logins)

    async def work(administration: "Administration") -> None:
        for name, login in logins.items():
            password = new_password()
            await record(administration, name, hashed(password))
            handover.give(name, login, password)
        await handover.wait_until_admitted()

    _as_admin(work)


def _own_credential() -> Credential:
    return Credential.load(credential_file(CLIENT_CREDENTIAL))


def _as_admin(work: Callable[["Administration"], Awaitable[T]]) -> T:
    from volery.client.administration import Administration

    async def connected() -> T:
        connection = Connection(_own_credential(), _PATIENCE_S)
        try:
            return await work(Administration(connection))
        finally:
            await connection.close()

    with named_as_flags(_FLAGS):
        return asyncio.run(connected())


def _limits(given: list[str] | None, unset: str = "default") -> dict[str, str | None]:
    limits = pairs("--limit", given)
    if unset != "none" and "none" in limits.values():
        remedy = "give a high one, or `default` for the cluster's"
        raise VoleryError("invalid", f"--limit: one user's cannot be `none`; {remedy}")
    return {k.replace("-", "_"): None if v == unset else v for k, v in limits.items()}


def _spelt(limits: Limits) -> str:
    values = ((name, str(value).removesuffix(".0")) for name, value in limits if value is not None)
    return " ".join(f"{name}={value}" for name, value in values) or "-"


def _role(is_admin: bool) -> str:
    return "admin" if is_admin else "user"


def _print_users(members: list[Member]) -> None:
    rows = (
        (m.name, "revoked" if m.revoked_at else _role(m.admin), m.account or "-", _spelt(m.limits))
        for m in members
    )
    print_table(("NAME", "ROLE", "ACCOUNT", "LIMITS"), rows)
