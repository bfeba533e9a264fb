"""A rank that has exited holds no resources while its files are stored, and is not yet done."""

import random

import pytest

from tests.support.bench import Bench
from tests.support.rights import add_user
from tests.unit.scheduler.sampling import for_seeds
from volery.messages.protocol import Cause, RankEnd, Storing, Wanted
from volery_services.scheduler.state import resources


def exit_(bench, job, task=0, rank=0, code=0, why="the store does not answer"):
    storing = Storing(end=RankEnd(cause=Cause.EXIT, exit_code=code), why=why)
    bench.tell(job, task, rank, storing=storing)


def test_its_cpus_go_to_the_next_job_and_its_dependant_waits_for_the_files():
    bench = Bench("a")
    bench.ask("set-defaults", limits={"cpus": 1})
    job = bench.submit()
    dependant, other = bench.submit(after=[job]), bench.submit()

    exit_(bench, job)

    assert (bench.nodes_of(other), bench.nodes_of(dependant)) == (["a"], [])
    assert bench.status(job).reason == (
        "it has exited, and its files are on node a: the store does not answer"
    )
    bench.restart()
    bench.end(job)
    assert (bench.status(job).state, bench.node("a").cpus_used) == ("completed", 1)


def test_if_its_node_is_lost_meanwhile_it_runs_again():
    bench = Bench("a", "b")
    exit_(bench, job := bench.submit())

    bench.silence(bench.nodes_of(job)[0], 60)

    assert bench.attempt(job).number == 2


def test_a_failed_ranks_files_do_not_keep_its_gang_running():
    bench = Bench("a", "b")
    exit_(bench, job := bench.submit(nodes=2), rank=1, code=7)

    assert bench.attempt(job).stopping.reason == "rank 1: exited with code 7"


@pytest.mark.parametrize(("code", "is_abandoned"), [(0, False), (1, True)])
def test_its_results_stop_waiting_for_room_once_its_gang_has_failed(code, is_abandoned):
    bench = Bench("a", cpus=2)
    exit_(bench, job := bench.submit(ranks=2))

    bench.tell(job, 0, 1, end=RankEnd(cause=Cause.EXIT, exit_code=code))

    sent = (message for _, message in bench.sent if isinstance(message, Wanted))
    latest = [it for wanted in sent for it in wanted.assignments if it.rank == 0][-1]
    assert latest.abandoned is is_abandoned


def test_its_agent_hears_of_a_cancel_even_if_it_was_stopping_already():
    bench = Bench("a")
    exit_(bench, job := bench.submit())
    bench.ask("drain", node="a", deadline=0)

    bench.ask("cancel", id=job)

    latest = [message for _, message in bench.sent if isinstance(message, Wanted)][-1]
    assert [(it.storing, it.abandoned) for it in latest.assignments] == [(True, True)]


def test_a_waiting_job_counts_on_no_room_from_it_and_evicts_another():
    bench = Bench("a")
    exit_(bench, exited := bench.submit(preemptible=True, time="1m"))
    running = bench.submit(preemptible=True, time="1h")

    waiting = bench.submit()
    assert bench.ask("why", id=waiting).expected_start == bench.now + 3600
    bench.submit(priority=1)
    assert (bench.attempt(exited).stopping, bool(bench.attempt(running).stopping)) == (None, True)


@pytest.mark.parametrize(("isolation", "nodes"), [("accounts", ["a"]), ("landlock", [])])
def test_it_keeps_other_users_off_a_serial_node_only_if_they_share_its_account(isolation, nodes):
    bench = Bench("a", cpus=2, sharing="serial", isolation=isolation)
    add_user(bench, "bob")
    job, bobs = bench.submit(), bench.submit("bob")
    assert not bench.nodes_of(bobs)

    exit_(bench, job)

    assert bench.nodes_of(bobs) == nodes
    bench.end(job)
    assert bench.nodes_of(bobs) == ["a"]


SHAPES = [{}, {"array": "1-60"}, {"ranks": 3}, {"exclusive": True}, {"preemptible": True}]


@for_seeds(quick=6, full=20)
def test_the_room_on_each_node_stays_right_through_any_order_of_events(seed):
    dice, bench = random.Random(seed), Bench("a", "b", cpus=2)
    for _ in range(8):
        bench.submit(priority=dice.choice([0, 0, 1]), **dice.choice(SHAPES))

    for _ in range(2000):
        ranks = [it for load in bench.state.loads.values() for it in load.ranks.values()]
        if not ranks:
            break
        attempt, rank = dice.choice(ranks)
        where = attempt.job, attempt.task, rank
        if (luck := dice.random()) < 0.02:
            bench.join(attempt.ranks[rank].node, cpus=2)
        elif luck < 0.5:
            exit_(bench, *where, why=str(dice.random()))
        else:
            bench.tell(*where, end=RankEnd(cause=Cause.EXIT, exit_code=0), took_s=0.001)
        for load in bench.state.loads.values():
            holding = [
                a for a, n in load.ranks.values() if a.allocated_at and not a.ranks[n].storing
            ]
            assert load.free[resources.CPUS] == 2000 - 1000 * len(holding) >= 0
        busy = sum(bool(load.ranks) for load in bench.state.loads.values())
        assert bench.state.working_millicpus == 2000 * busy
        if luck > 0.95:
            bench.restart()

    assert {job.state for job in bench.state.jobs.values()} == {"completed"}
    assert not bench.state.exclusive
    bench.check()


@pytest.mark.parametrize("cause", [Cause.LOST, Cause.UNSTORED])
def test_a_launcher_whose_files_never_arrive_is_not_rerun_for_free(cause):
    bench = Bench("a", "b")
    job = bench.submit(nodes=2, launch="first", requeues=0)
    exit_(bench, job)
    bench.obey_stop(job, rank=1)

    bench.end(job, cause=cause, detail="its files are gone")

    assert bench.status(job).state == "failed"
    assert "its files are gone" in bench.status(job).reason
