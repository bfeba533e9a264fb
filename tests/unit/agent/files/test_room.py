"""Who may wait for room on a node's disk."""

import random

import pytest

from volery_services.agent.files.room import Gang, Verdict, verdict

EARLIER, OWN, LATER = (Gang(job, 0, 1) for job in (1, 2, 3))


@pytest.mark.parametrize(
    ("size", "gang", "unstarted", "expected"),
    [
        (100, None, {EARLIER: 90}, Verdict.WAITS),
        (101, None, {}, Verdict.NEVER_FITS),
        (60, OWN, {OWN: 60}, Verdict.NEVER_FITS),
        (60, OWN, {LATER: 60}, Verdict.WAITS),
        (60, OWN, {EARLIER: 60}, Verdict.GIVES_WAY),
        (60, OWN, {EARLIER: 40}, Verdict.WAITS),
    ],
)
def test_a_rank_waits_only_for_room_that_will_come_free(size, gang, unstarted, expected):
    assert verdict(size, 100, gang, unstarted) is expected


@pytest.mark.parametrize("seed", range(50))
def test_gangs_that_arrive_in_any_order_on_each_node_never_wait_for_each_other(seed):
    chance = random.Random(seed)
    sizes = {Gang(job, 0, 1): chance.randrange(20, 101) for job in range(6)}
    nodes = [{} for _ in range(3)]

    while sizes:
        before = len(sizes)
        for held in nodes:
            for gang in chance.sample(list(sizes), len(sizes)):
                if gang not in held and sum(held.values()) + sizes[gang] <= 100:
                    held[gang] = sizes[gang]
        for gang, size in list(sizes.items()):
            lacking = [held for held in nodes if gang not in held]
            verdicts = {verdict(size, 100, gang, held) for held in lacking}
            if verdicts != {Verdict.WAITS}:  # It has run, or it has left these nodes.
                del sizes[gang]
                for held in nodes:
                    held.pop(gang, None)
        assert len(sizes) < before
