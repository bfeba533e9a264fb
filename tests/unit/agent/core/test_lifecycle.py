"""A rank's lifecycle, between the real `Agent` and a shell that only records its calls."""

from tests.unit.agent.core.kit import EXITED, Node, only, rank
from volery.messages.protocol import Cause, RankStart, StatusReport
from volery_services.agent.core.effects import RankEffect
from volery_services.agent.core.lifecycle import KEEPER_DIED, Lifecycles, RankLifecycle

RUNNING = {"pid": 7, "paused": False, "end": None, "passed": []}


class Shell:
    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        return lambda *args: self.calls.append((name, *args))

    def names(self):
        names, self.calls = [call[0] for call in self.calls], []
        return names


class Bench:
    """A node on which the first of the tasks has been opened."""

    def __init__(self, *tasks, **spec):
        self.node, self.shell = Node(**spec), Shell()
        self.ranks = Lifecycles(self.node.core, self._open, wake=lambda: None)
        self._perform(self.node.welcome(0, *tasks), 0)

    def _open(self, lifecycles, assignment, _job):
        self.lifecycle = RankLifecycle(lifecycles, assignment, self.shell)
        return self.lifecycle

    def _perform(self, effects, now):
        for effect in only(RankEffect, effects):
            self.ranks.perform(effect, now)
        return {it.key: it for report in only(StatusReport, effects) for it in report.ranks}

    def launched(self):
        [(_, launch)] = self.shell.calls
        self.lifecycle.on_launched(RankStart(), launch.batched)
        self.shell.calls.clear()
        return self

    def reports(self, now):
        self.ranks.tick(now)
        return self._perform(self.node.core.flush(now), now)

    def remove(self, version, *keys):
        self._perform(self.node.want(0, version, version - 1, removed=keys), 0)


def batch():
    return Bench(*(rank(f"t{n}", ahead=n > 0) for n in range(6))).launched()


def test_an_end_is_reported_only_after_the_files_are_stored():
    bench = Bench(rank("x")).launched()
    bench.lifecycle.on_exited(EXITED, 0)
    assert bench.shell.names() == ["store_files"]
    assert not any(report.end or report.storing for report in bench.reports(1).values())
    assert bench.ranks.next_deadline <= 1.5

    storing = bench.reports(1.5)["x.0"].storing
    assert (storing.end, storing.is_held_up) == (EXITED, False)

    bench.lifecycle.on_stored("x.0", EXITED, 2)
    assert bench.reports(2)["x.0"].end == EXITED


def test_a_keeper_is_released_only_once_the_scheduler_has_let_go():
    bench = Bench(rank("x")).launched()
    bench.lifecycle.on_exited(EXITED, 0)
    bench.lifecycle.on_stored("x.0", EXITED, 0)
    assert "release" not in bench.shell.names()

    bench.remove(11, "x.0")
    assert bench.shell.names() == ["release"]


def test_a_discard_ends_the_storing_and_the_release_waits_for_that():
    bench = Bench(rank("x")).launched()
    bench.lifecycle.on_exited(EXITED, 0)
    bench.remove(11, "x.0")
    assert bench.shell.names() == ["store_files", "stop_storing"]

    bench.lifecycle.on_stored("x.0", EXITED, 0)
    assert bench.shell.names() == ["release"]


def test_a_rank_that_is_discarded_in_its_preparation_has_nothing_to_store():
    bench = Bench(rank("x"), packages="six")
    bench.remove(11, "x.0")
    [_, (name, end)] = bench.shell.calls
    assert (name, end.cause) == ("cancel_preparation", Cause.RETURNED)

    bench.lifecycle.on_exited(end, 0, has_files=False)
    assert bench.shell.names()[2:] == ["release"]


def test_the_first_status_of_a_batch_ends_its_finished_tasks_and_makes_the_next_the_rank():
    bench = batch()
    bench.lifecycle.on_status(RUNNING | {"passed": [EXITED.model_dump()]}, 0)

    assert (bench.lifecycle.assignment.key, bench.shell.calls) == ("t1.0", [("serve", 1)])
    reports = bench.reports(0.1)
    assert (reports["t0.0"].end, reports["t1.0"].end) == (EXITED, None)
    assert reports["t2.0"].end.cause is Cause.RETURNED


def test_a_keeper_that_dies_in_a_batch_loses_all_its_tasks():
    bench = batch()
    bench.lifecycle.on_exited(KEEPER_DIED, 0)

    stored = [(task.key, end, index) for _, task, end, index in bench.shell.calls]
    assert stored == [(f"t{n}.0", KEEPER_DIED, n) for n in range(3)]


def test_an_evicting_agent_waits_for_its_ranks_and_then_kills_them():
    bench = Bench(rank("x")).launched()
    bench.node.core.leave(evict=True, now=0)

    assert (bench.ranks.may_exit(24, now=24), bench.ranks.may_exit(25, now=25)) == (False, True)
    bench.ranks.on_exit()
    assert bench.shell.calls == [("send", "kill", "stopped")]


def test_an_exiting_agent_starts_no_work_for_a_rank_that_it_is_still_preparing():
    bench = Bench(rank("x"), checkpoint_by="first")
    assert bench.shell.names() == ["prepare"]
    bench.node.core.leave(evict=True, now=0)

    bench.ranks.on_exit()

    assert bench.shell.calls == []
