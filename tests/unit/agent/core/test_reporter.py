"""Status reports must not pile up on a slow link, where heartbeats wait behind them."""

import pytest

from volery.messages.protocol import RankReport
from volery_services.agent.core.reporter import StatusReporter


def after_a_report_of(ranks):
    """Return a reporter that has sent that many ranks at time 0, and has news at 0.1."""
    reporter = StatusReporter()
    for number in range(ranks):
        reporter.add_rank(RankReport(key=str(number)), 0)
    reporter.compose(epoch=1, version=0, now=0, heartbeat_s=1)
    reporter.add_rank(RankReport(key="news"), 0.1)
    return reporter


@pytest.mark.parametrize(("ranks", "due_at"), [(3, 0.1), (200, 0.5)])
def test_news_waits_for_the_resend_only_behind_a_long_report(ranks, due_at):
    assert after_a_report_of(ranks).due_at == due_at


@pytest.mark.parametrize("event", [lambda it: it.on_confirmed(1), StatusReporter.on_joined])
def test_a_confirmation_or_a_join_ends_the_wait(event):
    event(reporter := after_a_report_of(200))

    assert reporter.due_at == 0.1
