"""Bugs that the simulation found, each reduced to a few steps of the pure cores."""

import itertools
import math

from volery.messages.profile import Profile
from volery.messages.protocol import Cause, Join, RankEnd, RankReady, StatusReport
from volery.messages.spec import JobSpec
from volery.messages.status import JobState
from volery.messages.verbs import VERBS
from volery_services.agent.core.agent import Agent
from volery_services.agent.core.effects import Launch, Prepare, Renew, Stop
from volery_services.agent.keeper.deadlines import Deadlines
from volery_services.scheduler.api import handlers
from volery_services.scheduler.core import HighWaterMark, Scheduler
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.rules import Rules


class Bench:
    """A scheduler and its agents, whose messages arrive at once while time stands still."""

    def __init__(self, *nodes):
        tokens = (f"{number:016x}" for number in itertools.count(1))
        rules = Rules(first_admin="ann")
        self.scheduler = Scheduler(State(), rules, tokens.__next__, HighWaterMark(), now=1000)
        self.agents = {
            name: Agent(
                next(tokens),
                next(tokens),
                Profile(host=name, address=name, millicpus=1000, memory_bytes=1 << 30),
            )
            for name in nodes
        }
        self.settle()

    def submit(self, **fields):
        spec = JobSpec(command=["work"], **fields)
        return self.scheduler.state.job(
            handlers.call(self.scheduler, "ann", VERBS["submit"], spec)().id
        )

    def settle(self):
        """Pass messages until there are none, and return what each agent did to its ranks."""
        done = {name: [] for name in self.agents}
        is_busy = True
        while is_busy:
            for name, message in self.scheduler.flush().to_agents:
                self.agents[name].receive(message, now=0)
            effects = [(name, e) for name, agent in self.agents.items() for e in agent.flush(0)]
            for name, effect in effects:
                match effect:
                    case Join():
                        self.scheduler.on_join(name, effect)
                    case StatusReport():
                        self.scheduler.on_report(name, effect)
                    case Prepare():
                        ready = RankReady(port=2000, master_port=2001)
                        self.agents[name].on_prepared(effect.assignment.key, ready, now=0)
                    case Launch() | Renew() | Stop():
                        done[name].append(effect)
            is_busy = bool(effects)
        return done


def test_a_rank_that_fails_because_its_peer_was_evicted_spends_no_retry():
    bench = Bench("a", "b")
    job = bench.submit(nodes=2, retries=0)
    keys = {name: launch.assignment.key for name, [launch] in bench.settle().items()}
    bench.agents["a"].leave(evict=True, now=0)
    [stop] = bench.settle()["a"]

    bench.agents["b"].on_ended(keys["b"], RankEnd(cause=Cause.EXIT, exit_code=1), now=0)
    bench.settle()
    bench.agents["a"].on_ended(keys["a"], RankEnd(cause=stop.cause, exit_code=143), now=0)
    bench.settle()

    assert job.state is JobState.QUEUED
    assert bench.scheduler.status(job).reason.startswith("evicted from node a")


def test_a_rank_that_never_pauses_must_still_start_before_its_grace_could_pass():
    bench = Bench("a")
    bench.submit(on_disconnect="continue")

    launch, renew = bench.settle()["a"]
    watch = Deadlines(0, launch.lease_until, kill_wait_s=10)
    watch.renew(renew.until, now=0)

    assert launch.lease_until < launch.assignment.grace.least_s
    assert watch.next_deadline == math.inf


def test_an_idle_leader_that_regains_its_lease_writes_a_batch_to_test_the_fence():
    scheduler = Bench("a").scheduler
    lineage = scheduler.state.head.lineage
    assert scheduler.flush().batch is None

    scheduler.reassert()

    assert scheduler.flush().batch is not None
    assert scheduler.state.head.lineage == lineage
