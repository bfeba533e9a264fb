"""The agent's and the keeper's safeguards, each with the promise that breaks without it."""

import math

from tests.simulation.patching import wrap
from tests.simulation.promises import Promise
from volery_services.agent.core.agent import Agent
from volery_services.agent.core.prefetch import Lines
from volery_services.agent.keeper.watch import Watch


def no_lease_check(patch):
    wrap(patch, Watch, "__init__", lambda real, self, now, _, *a: real(self, now, math.inf, *a))


def no_resume(patch):
    patch.setattr(Watch, "resume", lambda *_: [])


def no_memory_of_devices(patch):
    wrap(patch, Agent, "adopt", lambda real, *args: real(*args[:-2], (), args[-1]))


def no_count_of_seats(patch):
    wrap(patch, Lines, "take_for_free_seats", lambda real, self, _: real(self, ()))


def no_wait_for_the_muster(patch):
    wrap(patch, Agent, "on_prepared", lambda real, self, key, _, now: real(self, key, None, now))


MUTATIONS = [
    (no_lease_check, Promise.NO_OVERLAP),
    (no_lease_check, Promise.END_IS_FINAL),
    (no_resume, Promise.FINISHES),
    (no_count_of_seats, Promise.WITHIN_CAPACITY),
    (no_memory_of_devices, Promise.OWN_DEVICES),
    (no_wait_for_the_muster, Promise.TOGETHER),
]
