"""What `volery init` does. It is safe to repeat, and keeps each choice until it is changed."""

import contextlib
import fcntl
import socket
from collections.abc import Collection, Iterator
from pathlib import Path

from volery.errors import VoleryError
from volery.home import (
    CLIENT_CREDENTIAL,
    SERVICE_CREDENTIAL,
    credential_file,
    is_loopback,
)
from volery.wire import build
from volery_services.bus import certificates
from volery_services.bus.config import ServerFiles
from volery_services.bus.founders import Founders, write_founders
from volery_services.bus.plan import EVERY_ADDRESS, PLAN_FILE, Plan

_NEED_A_RESTART = {"advertise", "port", "listen", "monitor", "store_key"}


def revise(home: Path, **choices: object) -> Plan:
    """The home's plan with these fields changed. None leaves one as it is."""
    known = Plan.read(home) if (home / PLAN_FILE).exists() else None
    changes = {name: value for name, value in choices.items() if value is not None}
    if isinstance(hosts := changes.get("advertise"), list) and len(hosts) > 1:
        changes.setdefault("servers", 3)
    if changes.get("cert"):
        changes.setdefault("ca", None)
    plan = build(Plan, **(dict(known or ()) | changes))
    if known and plan.servers != known.servers:
        raise VoleryError(
            "conflict",
            f"this cluster has {known.servers} bus server(s); "
            "to change that, back it up and restore it into a new home",
        )
    if "listen" in changes and "advertise" not in changes:
        plan = plan.model_copy(update={"advertise": _reached_at(plan, known or Plan())})
    if plan.listen and is_loopback(plan.listen) and "advertise" in changes.keys() - {"listen"}:
        plan = plan.model_copy(update={"listen": changes.get("listen")})
    return plan


def _reached_at(plan: Plan, before: Plan) -> tuple[str, ...]:
    """For `--listen` alone. Names that were chosen before stay."""
    assert plan.listen
    if before.advertise != (before.listen,) and not is_loopback(before.advertise[0]):
        return before.advertise
    if plan.listen not in EVERY_ADDRESS:
        return (plan.listen,)
    return before.advertise if before.leaves_loopback else (socket.gethostname().lower(),)


def initialise(
    home: Path, plan: Plan, *, admin: str | None = None, renew: Collection[str] = ()
) -> Founders:
    """Write the plan, the credentials and each server's files."""
    are_supplied = credential_file(SERVICE_CREDENTIAL, home).parent != home
    if are_supplied and (admin or {*renew} - {"certificate"}):
        raise VoleryError("invalid", "the credentials come from $VOLERY_CREDENTIALS; change those")
    if (home / CLIENT_CREDENTIAL).exists() and not any(
        (home / name).exists() for name in (PLAN_FILE, SERVICE_CREDENTIAL)
    ):
        raise VoleryError("conflict", f"{home} belongs to a cluster whose bus runs elsewhere")
    if plan.cert and "certificate" in renew:
        raise VoleryError("invalid", f"--renew: {plan.cert} is supplied; replace that file")
    servers = [ServerFiles(home, number) for number in range(1, plan.servers + 1)]
    with contextlib.ExitStack() as stopped:
        for number in range(1, plan.servers + 1) if _needs_a_restart(home, plan) else ():
            stopped.enter_context(locked(home, number))
        if plan.uses_tls:
            certificates.chain_and_key(home, plan, renew="certificate" in renew)
        for files in servers:
            files.store_key(plan)
        if not are_supplied:
            ca, shared = certificates.authority(home, plan), plan.shared_agent
            write_founders(home, plan.url, ca, admin=admin, shared_agent=shared, renew=renew)
        founders = Founders.read(home, shared_agent=plan.shared_agent)
        plan.write(home)
    for number, files in enumerate(servers, start=1):
        # A server that runs has a follower, which sees the change and knows the latest users.
        with contextlib.suppress(Running), locked(home, number):
            files.write_all()
    return founders


def _needs_a_restart(home: Path, plan: Plan) -> bool:
    if not (home / PLAN_FILE).exists():
        return False
    known = Plan.read(home)
    moves = known.model_dump(include=_NEED_A_RESTART) != plan.model_dump(include=_NEED_A_RESTART)
    return moves or known.uses_tls != plan.uses_tls


class Running(VoleryError):
    pass


@contextlib.contextmanager
def locked(home: Path, number: int) -> Iterator[None]:
    """Keeps a server from being started twice, or given a new address while it runs."""
    with (home / f"bus-{number}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Running("conflict", f"the bus of {home} is running; stop it first") from None
        yield
