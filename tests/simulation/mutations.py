"""Safeguards to take out, each with the promise that the simulation must then find broken."""

import math

from tests.simulation.jetstream import Stream
from tests.simulation.log import Record
from tests.simulation.promises import Promise
from volery.protocol import Cause, Verdicts
from volery.runtime.election import Candidate
from volery.stored_job import StoredJob
from volery.timing import Grace
from volery_services.agent.core import Agent
from volery_services.agent.keeper.watch import Watch
from volery_services.agent.lines import Lines
from volery_services.detector.core import Detector
from volery_services.scheduler import outcomes, snapshot, views
from volery_services.scheduler.allowances import Allowances
from volery_services.scheduler.core import Scheduler
from volery_services.scheduler.state import State


def no_lease_check(patch):
    _wrap(patch, Watch, "__init__", lambda real, self, now, _, *a: real(self, now, math.inf, *a))


def no_fence(patch):
    def append(real, self, message, after):
        return real(self, message, self.latest()[0] if isinstance(message, Record) else after)

    _wrap(patch, Stream, "append", append)


def no_self_doubt(patch):
    patch.setattr(Detector, "doubt_self", lambda *_: None)


def no_count_of_a_users_tasks(patch):
    patch.setattr(Allowances, "observe", lambda *_: None)


def no_end_to_a_lead(patch):
    patch.setattr(Candidate, "leads", lambda self, _: self.holds)


def no_memory_of_keys(patch):
    _wrap(patch, State, "add_job", lambda real, self, job: (real(self, job), self.keys.clear()))


def no_limit_on_reruns(patch):
    patch.setattr(outcomes, "_spent_budget", lambda spec, setback, fault: None)


def no_resume(patch):
    patch.setattr(Watch, "resume", lambda *_: [])


def no_count_of_cpus_in_use(patch):
    def reconsider(real, self, node):
        self.loads[node.name].free["cpus"] = node.profile.millicpus
        real(self, node)

    _wrap(patch, State, "reconsider", reconsider)


def no_memory_of_devices(patch):
    _wrap(patch, Agent, "adopt", lambda real, *args: real(*args[:-2], (), args[-1]))


def no_count_of_seats(patch):
    _wrap(patch, Lines, "take_for_free_seats", lambda real, self, _: real(self, ()))


def no_wait_for_the_muster(patch):
    _wrap(patch, Agent, "on_prepared", lambda real, self, key, _, now: real(self, key, None, now))


def no_wait_for_every_commit(patch):
    patch.setattr(StoredJob, "committing_ranks", 1)


def no_wait_for_parents(patch):
    _wrap(patch, State, "add_job", lambda real, self, job: (job.awaited.clear(), real(self, job)))


def no_patience_with_silence(patch):
    def on_verdicts(real, self, verdicts):
        late = [it.model_copy(update={"silent_s": 2 * it.silent_s}) for it in verdicts.late]
        real(self, Verdicts(late=late))

    _wrap(patch, Scheduler, "on_verdicts", on_verdicts)


def too_long_a_grace(patch):
    _wrap(patch, Grace, "at", lambda real, self, age_s: real(self, age_s) + 3)


def no_excuse_for_a_lost_node(patch):
    _take_for_an_exit(patch, Cause.LOST)


def no_telling_a_stop_from_an_exit(patch):
    _take_for_an_exit(patch, Cause.STOPPED)


def no_setbacks_in_a_snapshot(patch):
    def load(real, data):
        for job in (state := real(data)).jobs.values():
            job.setbacks.clear()
        return state

    _wrap(patch, snapshot, "load", load)


def no_word_on_progress(patch):
    patch.setattr(views, "_progress", lambda *_: "")


MUTATIONS = [
    (no_lease_check, Promise.NO_OVERLAP),
    (no_lease_check, Promise.END_IS_FINAL),
    (no_fence, Promise.ONE_HISTORY),
    (no_self_doubt, Promise.SURVIVES_OUTAGE),
    (no_end_to_a_lead, Promise.JOB_KNOWN),
    (no_memory_of_keys, Promise.JOB_KEPT),
    (no_limit_on_reruns, Promise.STARTS_ONCE),
    (no_resume, Promise.FINISHES),
    (no_count_of_cpus_in_use, Promise.WITHIN_CAPACITY),
    (no_count_of_seats, Promise.WITHIN_CAPACITY),
    (no_count_of_a_users_tasks, Promise.WITHIN_LIMIT),
    (no_memory_of_devices, Promise.OWN_DEVICES),
    (no_wait_for_the_muster, Promise.TOGETHER),
    (no_wait_for_every_commit, Promise.RESTORES),
    (no_wait_for_parents, Promise.IN_ORDER),
    (no_patience_with_silence, Promise.SURVIVES_BLIP),
    (too_long_a_grace, Promise.MOVES_IN_TIME),
    (no_excuse_for_a_lost_node, Promise.FAIR_BLAME),
    (no_telling_a_stop_from_an_exit, Promise.END_IS_TRUE),
    (no_setbacks_in_a_snapshot, Promise.REPLAY),
    (no_word_on_progress, Promise.HAS_REASON),
]


def _take_for_an_exit(patch, cause):
    def blame_for(real, spec, node, end):
        misread = end.model_copy(update={"cause": Cause.EXIT})
        return real(spec, node, misread if end.cause is cause else end)

    _wrap(patch, outcomes, "blame_for", blame_for)


def _wrap(patch, owner, name, wrapper):
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *args: wrapper(real, *args))
