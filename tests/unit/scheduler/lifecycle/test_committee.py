"""Who is on the committee, and when a silent node's work may move."""

import random
from collections import Counter

import pytest

from tests.support.bench import Bench
from volery.errors import VoleryError
from volery.messages.committee import Confirmer, QuietSpan, majority_of
from volery.messages.detection import Silence, Verdicts
from volery.messages.protocol import Wanted, Welcome
from volery_services.scheduler.state import snapshot
from volery_services.scheduler.state.rules import Rules

HOUR = 3600


class Cluster(Bench):
    def add(self, *names, **options):
        for name in names:
            confirmer = Confirmer(address="10.0.0.1", port=7000, secret=2 * self._token())
            self.join(name, confirmer=confirmer, **options)
        self.spread()
        return self

    def spread(self, *, but=()):
        """Let the nodes take up the committees that they are offered."""
        for node in 2 * [it for it in self.state.nodes.values() if it.name not in but]:
            if node.committees and node.liveness != "failed":
                self.report(node.name, committee=node.committees[-1])

    @property
    def members(self):
        return [member.node for member in self.state.head.committees.current.members]

    def run_on(self, node, **fields):
        for name in self.state.nodes:
            self.ask("drain", node=name)
        self.ask("resume", node=node)
        self.tell(job := self.submit(**fields))
        return job

    def verdict(self, silent, quiet, position=None):
        """`silent` has seconds by node, and `quiet` the start and end of each member's quiet."""
        nodes = self.state.nodes
        verdicts = Verdicts(
            late=[Silence(node=it, epoch=nodes[it].epoch, silent_s=s) for it, s in silent.items()],
            quiet=[
                QuietSpan(node=it, epoch=nodes[it].epoch, start=start, end=end)
                for it, (start, end) in quiet.items()
            ],
            position=self.state.head.position if position is None else position,
        )
        self.scheduler.on_verdicts(verdicts)
        self.flush()
        self.check()


def quiet(names, start=-100, end=0):
    return dict.fromkeys(names, (start, end))


@pytest.mark.parametrize(("nodes", "needed"), [(2, 1), (3, 2), (4, 2), (5, 3), (9, 3)])
def test_work_moves_at_the_usual_speed_once_enough_members_are_heard(nodes, needed):
    bench = Cluster().add(*"abcdefghi"[:nodes])
    job, others = bench.run_on("a"), [name for name in bench.members if name != "a"]

    bench.verdict({"a": 5}, quiet(others[: needed - 1]))
    assert bench.nodes_of(job) == ["a"]

    bench.verdict({"a": 5}, quiet(others[:needed]))
    assert bench.nodes_of(job) == []


@pytest.mark.parametrize(
    ("spans", "moves"),
    [
        ({"b": (-5, 0), "c": (-50, 0)}, True),
        ({"b": (-4, 0), "c": (-50, 0)}, False),
        ({"b": (-30, -25), "c": (-50, 0)}, True),
        ({"b": (-30, -20), "c": (-22, 0)}, False),
        ({"b": (-100, -56), "c": (-100, 0)}, False),
    ],
)
def test_members_must_be_quiet_together_for_a_grace_within_the_silence(spans, moves):
    bench = Cluster().add("a", "b", "c")
    job = bench.run_on("a")

    bench.verdict({"a": 60}, spans)

    assert (bench.nodes_of(job) == []) is moves


@pytest.mark.parametrize("nodes", ["a", "abc"])
def test_with_most_nodes_silent_work_waits_out_the_window_and_says_so(nodes):
    bench = Cluster().add(*nodes)
    job = bench.run_on("a", grace=5)

    bench.verdict(dict.fromkeys(nodes[:2], HOUR), quiet(nodes[2:]))
    assert "`volery remove --force a`" in bench.status(job).reason
    assert "without the head for up to 1" in bench.node("a").reason

    bench.verdict(dict.fromkeys(nodes[:2], 1.1 * HOUR + 5.1), quiet(nodes[2:]))
    assert bench.nodes_of(job) == []


def test_after_a_restore_without_the_old_nodes_only_the_backups_jobs_wait_out_the_window():
    bench = Cluster().add("gone")
    bench.submit()
    old, saved = bench.submit(), snapshot.dump(bench.state)
    state, bench.standby = snapshot.load(saved), snapshot.load(saved)
    state.head.lineage = ""
    bench.elect(state)
    bench.join("fresh", cpus=8)
    new = bench.submit()
    bench.verdict({"gone": 5}, {})
    assert bench.status(new).reason == "the log was restored, and 1 node(s) have yet to rejoin"

    bench.wait(5)
    assert (bench.nodes_of(new), bench.nodes_of(old)) == (["fresh"], [])
    assert "`volery remove --force gone`" in bench.ask("why", id=old).reason
    bench.restart()
    assert (bench.nodes_of(bench.submit()), bench.nodes_of(old)) == (["fresh"], [])

    bench.ask("remove", node="gone", force=True)
    assert bench.nodes_of(old) == ["fresh"]


def test_an_admin_can_vouch_that_a_node_is_off():
    bench = Cluster().add("a")
    job = bench.run_on("a")
    with pytest.raises(VoleryError, match="is alive"):
        bench.ask("remove", node="a", force=True)
    bench.verdict({"a": 60}, {})
    with pytest.raises(VoleryError, match="add --force"):
        bench.ask("remove", node="a")

    bench.ask("remove", node="a", force=True)
    bench.add("b").check()

    assert bench.nodes_of(job) == ["b"]
    assert bench.status(job).attempts[0].reason == "node a was lost: an admin removed it"


def test_a_job_that_waives_the_lease_does_not_wait_for_the_committee():
    bench = Cluster().add("a")
    job = bench.run_on("a", on_disconnect="continue")

    bench.verdict({"a": 5}, {})

    assert bench.nodes_of(job) == []


def test_a_node_that_has_not_switched_may_still_have_its_old_committees_word():
    bench = Cluster().add("a")
    job = bench.run_on("a")
    bench.join("b", confirmer=Confirmer(address="10.0.0.2", port=1, secret=32 * "b"))
    before = bench.state.head.position

    bench.verdict({"a": 4}, quiet("b"))
    bench.restart()
    assert len(bench.state.nodes["a"].committees) == 2
    bench.report("a", committee=bench.state.nodes["a"].committees[-1])
    bench.verdict({"a": 60}, quiet("b"), position=before)
    assert bench.nodes_of(job) == ["a"], "that verdict is older than the switch"

    bench.verdict({"a": 60}, quiet("b"))
    assert bench.nodes_of(job) == ["b"]


def test_a_node_that_falls_silent_before_it_switches_is_held_to_both_committees():
    bench = Cluster().add("a")
    job = bench.run_on("a")
    bench.join("b", confirmer=Confirmer(address="10.0.0.2", port=1, secret=32 * "b"))

    bench.verdict({"a": 60}, quiet("b"))

    assert bench.nodes_of(job) == ["a"]


def test_another_machine_under_a_members_name_does_not_speak_for_it():
    bench = Cluster().add("a", "b")
    job = bench.run_on("a")
    bench.verdict({"a": 5, "b": 5}, {})
    bench.add("b", identity="b" * 16)

    bench.verdict({"a": 60}, quiet("b"))

    assert bench.nodes_of(job) == ["a"]


def test_an_agent_of_the_first_release_is_no_member_and_its_work_moves_as_before():
    bench = Cluster("old").add("a", "b")
    job = bench.run_on("old")
    told = [m.wanted if isinstance(m, Welcome) else m for name, m in bench.sent if name == "old"]

    bench.verdict({"old": 5, "a": 5, "b": 5}, {})

    assert bench.nodes_of(job) == []
    assert {it.committee for it in told if isinstance(it, Wanted)} == {None}


def test_turning_the_window_off_takes_the_committee_back():
    bench = Cluster().add("a")
    job = bench.run_on("a")
    bench.rules = Rules(first_admin="alice", max_outage_s=0)
    bench.restart()
    bench.spread()

    bench.verdict({"a": 5}, {})

    assert bench.nodes_of(job) == []


def test_a_failed_member_is_replaced_and_the_others_stay():
    bench = Cluster().add(*"cdefg").add("a", "b")
    assert bench.members == list("cdefg")

    bench.verdict({"e": 5}, {})
    bench.spread()

    assert bench.members == list("acdfg")


def test_no_two_nodes_are_given_the_same_key_or_a_members_secret():
    bench = Cluster().add("a", "b", "c")
    committee = bench.state.head.committees.current

    keys = [member.key for name in "abc" for member in committee.as_told_to(name).members]

    assert len({*keys, *(member.secret for member in committee.members)}) == 12


@pytest.mark.parametrize("seed", range(40))
def test_no_rack_or_host_has_a_majority_if_two_nodes_lie_outside_it(seed):
    rng, bench, places = random.Random(seed), Cluster(), {}
    for number in range(rng.randint(2, 12)):
        rack = f"r{rng.randrange(1 + seed % 3)}"
        places[name := f"n{number}"] = rack, f"{rack}h{rng.randrange(3)}"
        bench.add(name, host=places[name][1], labels={"rack": rack})

    members = Counter(place for name in bench.members for place in places[name])
    nodes = Counter(place for pair in places.values() for place in pair)

    assert len(bench.members) >= min(len(places), 4)
    for place, count in members.items():
        assert count < majority_of(len(bench.members)) or len(places) - nodes[place] < 2
