"""Mutations that each remove one of the services' safeguards, with the promise that then breaks."""

from tests.simulation.jetstream import Stream
from tests.simulation.patching import wrap
from tests.simulation.promises import Promise
from volery.messages.detection import Verdicts
from volery.messages.protocol import Cause
from volery.messages.stored_job import StoredJob
from volery.messages.timing import Grace
from volery.runtime.election import Candidate
from volery_services.detector.core import Detector
from volery_services.scheduler.core import Scheduler
from volery_services.scheduler.lifecycle import outcomes
from volery_services.scheduler.lifecycle.quotas import QuotaTracker
from volery_services.scheduler.state import snapshot, views
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.committees import Committees


def no_fence(patch):
    def append(real, self, message, after):
        return real(self, message, self.latest()[0] if isinstance(message, bytes) else after)

    wrap(patch, Stream, "append", append)


def no_self_doubt(patch):
    patch.setattr(Detector, "doubt_self", lambda *_: None)


def no_count_of_a_users_tasks(patch):
    patch.setattr(QuotaTracker, "observe", lambda *_: None)


def no_end_to_a_lead(patch):
    patch.setattr(Candidate, "leads", lambda self, _: self.holds)


def no_memory_of_keys(patch):
    wrap(patch, State, "add_job", lambda real, self, job: (real(self, job), self.keys.clear()))


def no_limit_on_reruns(patch):
    patch.setattr(outcomes, "_may_rerun", lambda spec, retry, fault: True)


def no_count_of_cpus_in_use(patch):
    def update_open(real, self, node):
        self.loads[node.name].free["cpus"] = node.profile.millicpus
        real(self, node)

    wrap(patch, State, "update_open", update_open)


def no_wait_for_every_commit(patch):
    patch.setattr(StoredJob, "committing_ranks", 1)


def no_wait_for_parents(patch):
    wrap(patch, State, "add_job", lambda real, self, job: (job.awaited.clear(), real(self, job)))


def no_patience_with_silence(patch):
    def on_verdicts(real, self, verdicts):
        late = [it.model_copy(update={"silent_s": 2 * it.silent_s}) for it in verdicts.late]
        real(self, Verdicts(late=late))

    wrap(patch, Scheduler, "on_verdicts", on_verdicts)


def no_regard_for_the_committee(patch):
    patch.setattr(Committees, "held_by", lambda *_: [])


def no_regard_for_an_earlier_committee(patch):
    def only_the_current(_real, self, _node):
        return [self.current] if self.current and self.current.members else []

    wrap(patch, Committees, "held_by", only_the_current)


def too_long_a_grace(patch):
    wrap(patch, Grace, "at", lambda real, self, age_s: real(self, age_s) + 3)


def no_excuse_for_a_lost_node(patch):
    _take_for_an_exit(patch, Cause.LOST)


def no_telling_a_stop_from_an_exit(patch):
    _take_for_an_exit(patch, Cause.STOPPED)


def no_retry_state_in_a_snapshot(patch):
    def load(real, data):
        for job in (state := real(data)).jobs.values():
            job.reruns.clear()
        return state

    wrap(patch, snapshot, "load", load)


def no_word_on_progress(patch):
    patch.setattr(views, "_progress", lambda *_: "")


def _take_for_an_exit(patch, cause):
    def cause_of(real, spec, node, end):
        misread = end.model_copy(update={"cause": Cause.EXIT})
        return real(spec, node, misread if end.cause is cause else end)

    wrap(patch, outcomes, "cause_of", cause_of)


MUTATIONS = [
    (no_fence, Promise.ONE_HISTORY),
    (no_self_doubt, Promise.SURVIVES_OUTAGE),
    (no_end_to_a_lead, Promise.JOB_KNOWN),
    (no_memory_of_keys, Promise.JOB_KEPT),
    (no_limit_on_reruns, Promise.STARTS_ONCE),
    (no_count_of_cpus_in_use, Promise.WITHIN_CAPACITY),
    (no_count_of_a_users_tasks, Promise.WITHIN_LIMIT),
    (no_wait_for_every_commit, Promise.RESTORES),
    (no_wait_for_parents, Promise.IN_ORDER),
    (no_patience_with_silence, Promise.SURVIVES_BLIP),
    (no_regard_for_the_committee, Promise.LAPSES_FIRST),
    (no_regard_for_an_earlier_committee, Promise.LAPSES_FIRST),
    (too_long_a_grace, Promise.MOVES_IN_TIME),
    (no_excuse_for_a_lost_node, Promise.FAIR_CHARGE),
    (no_telling_a_stop_from_an_exit, Promise.END_IS_TRUE),
    (no_retry_state_in_a_snapshot, Promise.REPLAY),
    (no_word_on_progress, Promise.HAS_REASON),
]
