"""Mutations that remove a safeguard of the agent or keeper, and the promise that then breaks."""

import copy
import math

from tests.simulation.patching import wrap
from tests.simulation.promises import Promise
from volery_services.agent.core import outage
from volery_services.agent.core.agent import Agent
from volery_services.agent.core.outage import CommitteeMember, Extension, LeaseExtension
from volery_services.agent.core.prefetch import PrefetchQueues
from volery_services.agent.keeper.deadlines import Deadlines


def no_lease_check(patch):
    wrap(patch, Deadlines, "__init__", lambda real, it, now, _, **k: real(it, now, math.inf, **k))


def no_end_to_a_superseded_rank(patch):
    """On rejoining, the node continues every paused rank, and not only the current ones."""
    patch.setattr(Agent, "_discard", lambda *_: None)


def no_resume(patch):
    patch.setattr(Deadlines, "resume", lambda *_: [])


def no_memory_of_devices(patch):
    wrap(patch, Agent, "adopt", lambda real, *args: real(*args[:-2], (), args[-1]))


def no_count_of_slots(patch):
    def as_if_none_were_taken(real, self, has_turn):
        empty = copy.copy(self)
        empty._held = {}
        return real(empty, has_turn)

    wrap(patch, PrefetchQueues, "take_for_free_slots", as_if_none_were_taken)


def no_wait_for_the_rendezvous(patch):
    wrap(patch, Agent, "on_prepared", lambda real, self, key, _, now: real(self, key, None, now))


def no_extension_of_leases(patch):
    patch.setattr(LeaseExtension, "due_at", lambda *_: math.inf)


def no_need_of_a_majority(patch):
    patch.setattr(outage, "majority_of", lambda _: 1)


def no_end_to_the_window(patch):
    def adopt(real, self, committee):
        real(self, committee.model_copy(update={"window_s": math.inf}))

    wrap(patch, LeaseExtension, "adopt", adopt)


def no_refusal_while_the_head_answers(patch):
    def confirm(real, self, now):
        self._refuses_until = -math.inf
        return real(self, now)

    wrap(patch, CommitteeMember, "confirm", confirm)


def no_count_of_confirmations(patch):
    def confirm(real, self, now):
        before, away_s = self._confirmed_at, real(self, now)
        self._confirmed_at = before
        return away_s

    wrap(patch, CommitteeMember, "confirm", confirm)


def no_doubt_of_a_paused_rank(patch):
    patch.setattr(outage, "Extension", lambda sent_at, _: Extension(sent_at, is_current=True))


MUTATIONS = [
    (no_extension_of_leases, Promise.RUNS_ON),
    (no_need_of_a_majority, Promise.LAPSES_FIRST),
    (no_end_to_the_window, Promise.LAPSES_FIRST),
    (no_refusal_while_the_head_answers, Promise.MOVES_IN_TIME),
    (no_count_of_confirmations, Promise.LAPSES_FIRST),
    (no_lease_check, Promise.LAPSES_FIRST),
    (no_end_to_a_superseded_rank, Promise.NO_OVERLAP),
    (no_end_to_a_superseded_rank, Promise.END_IS_FINAL),
    (no_doubt_of_a_paused_rank, Promise.NO_OVERLAP),
    (no_resume, Promise.FINISHES),
    (no_count_of_slots, Promise.WITHIN_CAPACITY),
    (no_memory_of_devices, Promise.OWN_DEVICES),
    (no_wait_for_the_rendezvous, Promise.TOGETHER),
]
