"""Whose jobs a node may take, given how well it keeps users apart."""

from collections.abc import Iterator

from volery.messages.profile import Sharing, StoredProfile
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Attempt, Job
from volery_services.scheduler.state.nodes import Node

_REPORTED = {mode.value: mode for mode in Sharing}
_BY_ISOLATION = {"accounts": Sharing.SERIAL, "landlock": Sharing.SERIAL}
"""An agent of release 0.1.0 hides its credential with these, but shares /tmp and /proc."""
_DESCRIPTIONS = {
    Sharing.ISOLATED: "any users, side by side",
    Sharing.TRUSTED: "trusted users, side by side",
    Sharing.SERIAL: "one user at a time",
}


def mode_of(profile: StoredProfile) -> Sharing:
    """A mode that this release does not know counts as the strictest."""
    if profile.sharing:
        return _REPORTED.get(profile.sharing, Sharing.ADMIN)
    return _BY_ISOLATION.get(profile.isolation, Sharing.ADMIN)


def is_serial(node: Node) -> bool:
    return mode_of(node.profile) is Sharing.SERIAL


def refusal(state: State, node: Node, user: str) -> str | None:
    """Why the node never takes the user's jobs, in words that follow a count of nodes."""
    if mode_of(node.profile) is not Sharing.ADMIN or user == state.head.directory.first_admin:
        return None
    return f"for the first admin only ({_remedy(node.profile)})"


def occupants(state: State, node: Node) -> Iterator[Attempt]:
    """Yield an attempt for each rank that makes the node its user's.

    A rank that only waits for its results to be stored counts where users share one account, since
    another user's job could make those files unreadable.
    """
    for attempt, number in state.loads[node.name].ranks.values():
        if not (attempt.ranks[number].has_exited and node.profile.isolation == "accounts"):
            yield attempt


def jobs_of_others(state: State, node: Node, user: str) -> Iterator[Job]:
    """The other users' jobs that keep this user off the node, once for each of their ranks."""
    if is_serial(node):
        for attempt in occupants(state, node):
            if (job := state.jobs[attempt.job]).user != user:
                yield job


def locks_others_out(state: State, node: Node, user: str) -> bool:
    """Whether a job of the user would take a node that is still open to the other users."""
    is_open_to_all = is_serial(node) and not any(occupants(state, node))
    return is_open_to_all and not state.head.directory.users.keys() <= {user}


def describe(state: State, node: Node) -> str:
    """The text that `volery nodes` shows."""
    mode = mode_of(node.profile)
    if mode is Sharing.ADMIN:
        is_team = state.head.directory.users.keys() - {state.head.directory.first_admin}
        return "the first admin only" + (f" ({_remedy(node.profile)})" if is_team else "")
    if mode is Sharing.SERIAL and (attempt := next(occupants(state, node), None)):
        return f"{_DESCRIPTIONS[mode]}, now {state.jobs[attempt.job].user}"
    return _DESCRIPTIONS[mode]


def _remedy(profile: StoredProfile) -> str:
    if not profile.sharing:
        return "jobs can read the agent's credential; upgrade the agent"
    if profile.sharing == Sharing.ADMIN and profile.hides_credential:
        return "nothing cleans /tmp between users; set `clean` or `trust_users`"
    return "jobs can read the agent's credential; isolate them or set `trust_users`"
