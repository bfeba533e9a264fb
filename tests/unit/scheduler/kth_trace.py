"""Replays of a real machine's log: slow, so only `make test-trace` runs them."""

import os
from pathlib import Path

import pytest

from volery_services.cli.jobs import trace
from volery_services.scheduler import replay
from volery_services.scheduler.state.policy import Policy
from volery_services.scheduler.state.rules import Rules

pytestmark = pytest.mark.skipif("KTH" not in os.environ, reason="KTH does not name the trace")


def figures(policy):
    recorded = trace.read(Path(os.environ["KTH"]))
    return replay.figures(recorded.jobs, recorded.cpus, Rules(policy=Policy.parse(policy)))


def test_easy_gives_the_published_figures_on_the_kth_trace():
    easy = figures("easy")

    assert (easy.jobs, easy.max_wait_s) == (28_481, 262_194)
    assert easy.mean_bounded_slowdown == pytest.approx(92.58, rel=0.02)


def test_the_default_nearly_halves_easys_slowdown_and_starves_nobody():
    default = figures("default")

    assert default.mean_bounded_slowdown <= 50
    assert default.max_wait_s <= 1.5 * 262_194
