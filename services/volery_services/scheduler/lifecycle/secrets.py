"""Stores users' secrets encrypted, and opens them only for the node that runs a job of theirs."""

from volery import limits
from volery.errors import VoleryError
from volery.messages.secrets import AskSecrets, SealedSecrets, SecretInfo
from volery.runtime.sealing import seal, unseal
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.attempt import Attempt
from volery_services.scheduler.state.belongings import Secret
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.ledger import Ledger


def store(ledger: Ledger, user: str, name: str, value: str) -> None:
    own = ledger.state.head.secrets.get(user, {})
    if name not in own and len(own) >= limits.SECRETS_PER_USER:
        raise VoleryError("too_large", f"a user may have {limits.SECRETS_PER_USER} secrets")
    sealed = seal(ledger.rules.secrets_key, value.encode(), f"{user} {name}", _random(ledger))
    ledger.record(facts.SecretSet(user=user, name=name, secret=Secret(sealed, ledger.now)))


def remove(ledger: Ledger, user: str, name: str) -> None:
    find(ledger.state, user, name)
    ledger.record(facts.SecretSet(user=user, name=name, secret=None))


def find(state: State, user: str, name: str) -> Secret:
    if secret := state.head.secrets.get(user, {}).get(name):
        return secret
    remedy = "`volery secret list` shows those that are set"
    raise VoleryError("not_found", f"{user} has no secret named {name}; {remedy}")


def listed(ledger: Ledger, user: str) -> list[SecretInfo]:
    return [
        SecretInfo(name=name, set_at=secret.set_at, is_readable=bool(_open(ledger, user, name)))
        for name, secret in sorted(ledger.state.head.secrets.get(user, {}).items())
    ]


def for_rank(ledger: Ledger, node: str, request: AskSecrets) -> SealedSecrets:
    job = ledger.state.jobs[attempt_of(ledger.state, node, request).job]
    values = [value_of(ledger, job.user, name) for name in job.spec.secrets]
    return SealedSecrets(data=sealed_for(ledger, request, values))


def attempt_of(state: State, node: str, request: AskSecrets) -> Attempt:
    """Return the attempt that the request names, or raise unless this very agent runs it."""
    placed = state.rank_on(node, request.token, request.rank)
    if not placed or state.nodes[node].identity != request.identity:
        raise VoleryError("denied", "this node has no such attempt, or it has been superseded")
    return placed[0]


def value_of(ledger: Ledger, user: str, name: str) -> bytes:
    if not (value := _open(ledger, user, name)):
        cause = f"{name} was encrypted with another cluster's key"
        raise VoleryError("damaged", f"{cause}; `volery secret set {name}` stores it again")
    return value


def sealed_for(ledger: Ledger, request: AskSecrets, values: list[bytes]) -> bytes:
    return seal(request.key, b"\0".join(values), request.token, _random(ledger))


def _open(ledger: Ledger, user: str, name: str) -> bytes | None:
    return unseal(ledger.rules.secrets_key, find(ledger.state, user, name).sealed, f"{user} {name}")


def _random(ledger: Ledger) -> bytes:
    return bytes.fromhex(ledger.new_token() + ledger.new_token())
