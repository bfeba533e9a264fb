"""Chooses the committee, and works out when a silent node cannot have had its confirmations.

`volery.messages.committee` describes the protocol.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from volery.messages.committee import QuietSpan, majority_of
from volery.messages.detection import Verdicts
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.committees import StoredCommittee, StoredMember
from volery_services.scheduler.state.ledger import Ledger
from volery_services.scheduler.state.nodes import Liveness, Node

SIZE = 5

_WINDOW_MARGIN = 1.1  # The node counts the window on its own clock, which may be slow.
_ABOUT_CANDIDATES = (
    *(facts.Elected, facts.Enrolled, facts.NodeForgotten),
    *(facts.NodeJoined, facts.LivenessChanged),
)


class Span(NamedTuple):
    """A time in which nothing renewed a node's leases, in seconds from a verdict."""

    start: float
    end: float


def may_change_choice(fact: facts.Fact) -> bool:
    is_leaving = isinstance(fact, facts.NodeReported) and fact.condition.leaving
    return is_leaving or isinstance(fact, _ABOUT_CANDIDATES)


def review(ledger: Ledger) -> None:
    """Record a new committee, if the best one for the present nodes is not the current one."""
    state, window_s = ledger.state, ledger.rules.max_outage_s
    current = state.head.committees.current
    sitting = {member.node for member in current.members} if current else set()
    chosen = choose(list(_candidates(state)), sitting) if window_s else []
    members = tuple(
        StoredMember(node.name, node.identity, it.address, it.port, it.secret)
        for node in sorted(chosen, key=lambda node: node.name)
        if (it := node.confirmer)
    )
    if (current.window_s, current.members) != (window_s, members) if current else members:
        committee = StoredCommittee(ledger.new_token(), window_s, members)
        ledger.record(facts.CommitteeChosen(committee=committee))


def choose(candidates: Sequence[Node], sitting: set[str]) -> list[Node]:
    """Spread the members over zones, racks and hosts, and otherwise keep the `sitting` ones.

    None of those gets a majority if two nodes lie outside it. Otherwise its loss could not be told
    from an outage of the head, and its work would not move.
    """
    places = {node.name: _places_of(node) for node in candidates}
    chosen: dict[str, Node] = {}
    taken = Counter[tuple[str, ...]]()

    def preference(node: Node) -> tuple[object, ...]:
        crowding = [taken[place] for place in places[node.name]]
        return *crowding, node.name not in sitting, not node.takes_work, node.name

    for _ in range(min(SIZE, len(candidates))):
        best = min((node for node in candidates if node.name not in chosen), key=preference)
        chosen[best.name] = best
        taken.update(places[best.name])
    if len(chosen) == SIZE and majority_of(SIZE) in map(taken.get, places[best.name]):
        del chosen[best.name]
    return list(chosen.values())


def unrenewed_spans(state: State, node: Node, silent_s: float, verdicts: Verdicts) -> list[Span]:
    """Return the spans of a node's silence in which no committee can have confirmed either."""
    if node.committees and verdicts.position < node.switched_at:
        return []  # The verdict may be from when the node held a committee that we have dropped.
    committees = state.head.committees.held_by(node)
    quiet = [_quiet_members(state, committee, verdicts.quiet) for committee in committees]
    windows_end = [_WINDOW_MARGIN * committee.window_s - silent_s for committee in committees]
    starts = {-silent_s, *windows_end, *(span.start for spans in quiet for span in spans)}

    def end_from(start: float) -> float:
        # All committees must be ruled out at once, since the node may switch between them.
        ends = (
            _vetoed_until(start, spans, committee.veto)
            for committee, spans, window_end in zip(committees, quiet, windows_end, strict=True)
            if start < window_end
        )
        return min(ends, default=0)

    return [Span(start, end_from(start)) for start in sorted(starts) if start >= -silent_s]


def _vetoed_until(start: float, quiet: Iterable[QuietSpan], veto: int) -> float:
    """Return until when, from `start` on, at least `veto` members all confirmed nothing."""
    ends = sorted(span.end for span in quiet if span.start <= start)
    return ends[-veto] if len(ends) >= veto else -math.inf


def _quiet_members(
    state: State, committee: StoredCommittee, quiet: Iterable[QuietSpan]
) -> list[QuietSpan]:
    nodes = (member.find_in(state.nodes) for member in committee.members)
    epochs = {node.name: node.epoch for node in nodes if node}
    return [span for span in quiet if epochs.get(span.node) == span.epoch]


def _candidates(state: State) -> Iterable[Node]:
    for node in state.nodes.values():
        is_staying = node.liveness is not Liveness.FAILED and not node.condition.leaving
        if (
            node.confirmer
            and is_staying
            and not state.head.directory.has_revoked("node", node.name)
        ):
            yield node


def _places_of(node: Node) -> list[tuple[str, ...]]:
    labels = node.profile.labels
    path = labels.get("zone", ""), labels.get("rack", ""), node.profile.host
    return [path[:1], path[:2], path]
