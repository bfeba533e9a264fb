"""`why` and `plan` change nothing that real placement reads."""

import random

from tests.support.bench import Bench
from tests.unit.scheduler.placement.test_placement import racks
from tests.unit.scheduler.sampling import for_seeds
from volery.messages.protocol import Cause
from volery_services.scheduler.state import snapshot

SHAPES = [
    *({}, {}, {"cpus": 0.5}, {"cpus": 0.5, "array": "1-5"}, {"array": "1-30%4", "retries": 2}),
    *({"nodes": 3}, {"nodes": 12, "within": "1ms"}, {"exclusive": True}, {"prefer_data": ["set"]}),
    *({"time": "1m", "preemptible": True}, {"priority": 1, "array": "1-9"}),
]


def test_identical_plans_give_one_answer_and_a_submit_then_starts_there(cluster_of):
    bench = cluster_of(*(f"n{number:02}" for number in range(20)), cpus=4)
    bench.submit()

    answers = [bench.ask("plan", command=["true"]).starts_on for _ in range(4)]

    assert answers == [bench.nodes_of(bench.submit())] * 4


def play(seed, *, with_dry_runs):
    """Run a random workload, and return every placement and the final snapshot."""
    work, dry = random.Random(seed), random.Random(-seed)
    bench, placements = Bench(policy=work.choice(["default", "easy", "default+pack"])), []
    racks(bench, *work.choice([(12, 12), (40, 40)]))
    bench.join("holder", data=("set",))
    for _ in range(40):
        bench.submit(work.choice(["alice", "bob"]), **work.choice(SHAPES))
        if work.random() < 0.3 and (running := bench.running()):
            attempt = work.choice(running)
            cause = Cause.STOPPED if attempt.stopping else Cause.EXIT
            for rank in range(len(attempt.ranks)):
                bench.end(attempt.job, attempt.task, rank, work.choice([0, 0, 1]), cause)
        # A dry run may come after the clock has advanced, and before the next pass.
        bench.now += work.choice([0, 0.3, 2])
        bench.scheduler.advance(bench.now)
        with bench.in_one_batch():
            for _ in range(3 if with_dry_runs else 0):
                user = dry.choice(["alice", "bob"])
                bench.ask("plan", user, command=["true"], **dry.choice(SHAPES))
                bench.ask("why", id=dry.choice(list(bench.state.jobs)))
        placements.append([(a.token, [rank.node for rank in a.ranks]) for a in bench.running()])
    return placements, snapshot.dump(bench.state)


@for_seeds(quick=4, full=30)
def test_a_workload_is_placed_the_same_with_and_without_dry_runs(seed):
    assert play(seed, with_dry_runs=True) == play(seed, with_dry_runs=False)
