"""A search for close hosts that raises an exception is logged, explained and retried."""

import itertools
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from tests.unit.scheduler.placement.test_placement import racks
from volery_services.scheduler.placement import searches

INLINE, IN_THE_BACKGROUND = (2, 2), (51, 51)


@pytest.fixture
def selector(monkeypatch):
    """Make searches raise until `is_broken` is cleared."""
    selector, real = SimpleNamespace(is_broken=True), searches.select

    def select(*args):
        if selector.is_broken:
            raise ValueError("singular matrix")
        return real(*args)

    monkeypatch.setattr(searches, "select", select)
    return selector


@pytest.mark.parametrize("sizes", [INLINE, IN_THE_BACKGROUND])
def test_a_failed_search_is_logged_explained_and_retried(cluster_of, selector, sizes):
    racks(bench := cluster_of(), *sizes)
    with capture_logs() as logged:
        job = bench.submit(nodes=2)
    selector.is_broken = False
    told = bench.ask("why", id=job)

    assert (logged[0]["event"], logged[0]["exc_info"]) == ("a search for hosts failed", True)
    assert "failed (ValueError('singular matrix')); it is tried again after 1 s" in told.reason
    assert (told.reason, told.expected_start) == (bench.status(job).reason, None)
    bench.wait(1)
    bench.wait(1)
    assert len(bench.nodes_of(job)) == 2


def test_retries_back_off_to_one_in_five_minutes_and_hold_up_no_other_job(cluster_of, selector):
    racks(bench := cluster_of(), *INLINE)
    job, tried_at = bench.submit(nodes=2), [bench.now]
    for _ in range(700):
        with capture_logs() as logged:
            bench.wait(1)
        tried_at += [bench.now] * len(logged)

    assert [b - a for a, b in itertools.pairwise(tried_at)] == [1, 2, 4, 8, 16, 300, 300]
    assert bench.nodes_of(job) == []
    assert bench.nodes_of(bench.submit())


def test_a_plan_whose_search_fails_says_so(cluster_of, selector):
    racks(bench := cluster_of(), *INLINE)

    assert "singular matrix" in bench.ask("plan", command=["true"], nodes=2).reason
