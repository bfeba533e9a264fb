from tests.unit.agent.test_core import EXITED, Node, only, rank
from volery.messages.protocol import Cause, RankStart, StatusReport
from volery_services.agent.core.effects import Launch
from volery_services.agent.core.prefetch import PATIENCE_S


def with_a_line(length, **spec):
    """One seat, and what is launched in it."""
    node = Node(**spec)
    line = [rank(f"t{number}", ahead=number > 0) for number in range(1 + length)]
    [launch] = only(Launch, node.welcome(0, *line))
    return node, launch


def causes(effects):
    reports = only(StatusReport, effects)
    return {news.key: news.end.cause for report in reports for news in report.ranks if news.end}


def test_a_task_in_line_starts_when_a_seat_is_free_and_no_sooner():
    node, first = with_a_line(2)
    node.core.on_started(first.assignment.key, RankStart(), 0)
    assert not only(Launch, node.core.flush(0.01))

    node.core.on_ended("t0.0", EXITED, 0.02)
    assert [launch.assignment.key for launch in only(Launch, node.core.flush(0.02))] == ["t1.0"]


def test_tasks_behind_a_long_one_are_given_back():
    node, _ = with_a_line(2)
    assert causes(node.core.flush(PATIENCE_S - 0.01)) == {}
    assert causes(node.core.flush(PATIENCE_S)) == {"t1.0": Cause.RETURNED, "t2.0": Cause.RETURNED}


def test_what_a_sprint_does_not_reach_is_given_back_and_the_next_is_shorter():
    node, sprint = with_a_line(40)
    assert [it.token for it in sprint.followers] == [f"t{number}" for number in range(1, 8)]

    node.core.on_settled("t0.0", 1, 0.01)
    node.core.on_ended("t0.0", EXITED, 0.01)
    node.core.on_ended("t1.0", EXITED, 0.01)
    effects = node.core.flush(0.02)

    returned = {f"t{number}.0": Cause.RETURNED for number in range(2, 8)}
    assert causes(effects) == {"t0.0": Cause.EXIT, "t1.0": Cause.EXIT} | returned
    [following] = only(Launch, effects)
    assert (following.assignment.token, len(following.followers)) == ("t8", 3)


def test_an_agent_that_leaves_gives_its_line_back_at_once():
    node, _ = with_a_line(2)
    node.core.leave(evict=False, now=0.01)
    assert causes(node.core.flush(0.01)) == {"t1.0": Cause.RETURNED, "t2.0": Cause.RETURNED}
