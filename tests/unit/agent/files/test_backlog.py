"""Which commits a rank keeps and ships, and that a gang's ranks meet on some of them."""

import random

import pytest

from tests.support.bench import Bench
from volery import VoleryError
from volery.messages.protocol import Commit, RankProgress
from volery_services.agent.files import backlog
from volery_services.scheduler.lifecycle import checkpoints


def kept_after(commits, *, in_gang):
    numbers = set()
    for number in range(1, commits + 1):
        numbers.add(number)
        numbers -= backlog.superseded(numbers, in_gang=in_gang)
    return numbers


def test_a_rank_that_commits_alone_keeps_only_its_latest():
    assert kept_after(100, in_gang=False) == {100}


@pytest.mark.parametrize("commits", [2, 41, 64, 360, 1024])
def test_a_gangs_rank_keeps_few_but_always_its_last_two(commits):
    kept = kept_after(commits, in_gang=True)

    assert {commits - 1, commits} <= kept
    assert len(kept) == commits.bit_length()


def test_the_roundest_new_commit_goes_first_while_the_rank_runs_and_the_last_once_it_has_exited():
    numbers = {32, 48, 52, 54, 55}

    assert backlog.next_to_ship(numbers, 40, by_roundness=True) == 48
    assert backlog.next_to_ship(numbers, 56, by_roundness=True) == 55
    assert backlog.next_to_ship(numbers, 40, by_roundness=False) == 55


class Rank:
    """Ships as an outbox does, where an upload takes about `upload_steps` commits' time."""

    def __init__(self, bench, job, rank, upload_steps):
        self.bench, self.job, self.rank, self.upload_steps = bench, job, rank, upload_steps
        self.waiting, self.in_flight, self.shipped, self.left = set(), None, 0, 0

    def commit(self, number):
        self.waiting.add(number)
        self.waiting -= backlog.superseded(self.waiting, in_gang=True) - {self.in_flight}

    def ship(self, chance, *, has_exited, is_head_away):
        if not self.in_flight and self.waiting:
            self.in_flight = backlog.next_to_ship(
                self.waiting, self.shipped, by_roundness=not has_exited
            )
            self.left = self.upload_steps * chance.uniform(0.5, 1.5)
        if is_head_away:
            return
        progress = RankProgress(activity="saving checkpoint") if self.in_flight else None
        if progress != self.bench.attempt(self.job).ranks[self.rank].progress:
            self.bench.tell(self.job, rank=self.rank, progress=progress)
        self.left -= 1
        if self.in_flight and self.left <= 0:
            self._log(self.in_flight)

    def _log(self, number):
        attempt = self.bench.attempt(self.job)
        request = Commit(token=attempt.token, rank=self.rank, number=number, ref=str(number))
        node = attempt.ranks[self.rank].node
        try:
            whole = checkpoints.commit(self.bench.scheduler.ledger, node, request).whole
        except VoleryError as error:
            if error.code != "rate_limited":
                raise
        else:
            self.waiting = {n for n in self.waiting if n > whole and n != number}
            self.in_flight, self.shipped = None, max(self.shipped, number)


@pytest.mark.parametrize("seed", range(12))
def test_over_unequal_links_and_an_outage_checkpoints_keep_counting_and_so_does_the_last(seed):
    chance, bench = random.Random(seed), Bench("a", "b", "c")
    job = bench.submit(nodes=3)
    ranks = [Rank(bench, job, n, chance.choice([0.5, 2, 5, 12])) for n in range(3)]
    slowest, commits = max(1, *(rank.upload_steps for rank in ranks)), chance.randrange(400, 600)
    outage = range(began := chance.randrange(100), began + chance.randrange(100))

    for number in range(1, commits + 200):
        for rank in chance.sample(ranks, 3):
            if number <= commits:
                rank.commit(number)
            rank.ship(chance, has_exited=number > commits, is_head_away=number in outage)
        attempt = bench.attempt(job)
        assert max(len(rank.commits) for rank in attempt.ranks) <= 12
        if outage.stop + 16 * slowest < number <= commits:
            assert number - attempt.committed <= 12 * slowest

    assert bench.attempt(job).committed == commits
    assert not any(rank.waiting for rank in ranks)
