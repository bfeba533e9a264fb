"""What `volery init` does. It is safe to repeat, and keeps each choice until it is changed."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Collection, Iterator
from pathlib import Path

from volery.errors import VoleryError
from volery.transport.home import SERVICE_CREDENTIAL, credential_file, is_loopback
from volery.wire import build
from volery_services.bus import certificates, store_key
from volery_services.bus.config import ServerFiles, store_of
from volery_services.bus.founders import FILES, Founders, write_founders
from volery_services.bus.plan import EVERY_ADDRESS, PLAN_FILE, Plan


def present_plan(home: Path) -> Plan | None:
    return Plan.read(home) if (home / PLAN_FILE).exists() else None


def revise(home: Path, **choices: object) -> Plan:
    """The home's plan with these fields changed. None leaves one as it is."""
    known = present_plan(home)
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
        return plan.model_copy(update={"advertise": _reached_at(plan, known or Plan())})
    if "advertise" in changes and "listen" not in changes and is_loopback(plan.listen or ""):
        return plan.model_copy(update={"listen": None})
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
    _check_renewal(plan, renew)
    known, numbers = present_plan(home), range(1, plan.servers + 1)
    is_a_head = known or (home / SERVICE_CREDENTIAL).exists()
    if not is_a_head and any((home / name).exists() for name in FILES.values()):
        raise VoleryError("conflict", f"{home} belongs to a cluster whose bus runs elsewhere")
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stopped:
        for number in numbers:
            if known and plan.takes_a_restart_from(known):
                stopped.enter_context(locked(home, number))
            store_key.fitting(store_of(home, number), plan.store_key)
        if plan.uses_tls:
            certificates.prepare(home, plan, renew="certificate" in renew)
        if not are_supplied:
            ca, shared = certificates.authority(home, plan), plan.shared_agent
            write_founders(home, plan.url, ca, admin=admin, shared_agent=shared, renew=renew)
        founders = Founders.read(home, shared_agent=plan.shared_agent)
        plan.write(home)
    for number in numbers:
        # A server that runs has a follower, which sees the change and knows the latest users.
        with contextlib.suppress(Running), locked(home, number):
            ServerFiles(home, number).write_all()
    return founders


def _check_renewal(plan: Plan, renew: Collection[str]) -> None:
    if "certificate" in renew and plan.cert:
        raise VoleryError("invalid", f"--renew: {plan.cert} is supplied; replace that file")
    if "certificate" in renew and not plan.uses_tls:
        raise VoleryError("invalid", "--renew: a bus on loopback has no certificate")
    if "agents" in renew and not plan.shared_agent:
        cause = "the agents share no credential; for a node's own, use `volery node add --replace`"
        raise VoleryError("invalid", f"--renew: {cause}")


class Running(VoleryError):
    pass


@contextlib.contextmanager
def locked(home: Path, number: int) -> Iterator[None]:
    """Keeps a server from being started twice, or given a new address while it runs."""
    with open(os.open(home / f"bus-{number}.lock", os.O_WRONLY | os.O_CREAT, 0o600), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Running("conflict", f"the bus of {home} is running; stop it first") from None
        yield
