import pytest

from tests.unit.agent.core.kit import EXITED, Node, only, rank
from volery.messages.protocol import Cause, RankStart, StatusReport
from volery_services.agent.core.effects import Launch, Prepare
from volery_services.agent.core.prefetch import QUEUE_TIMEOUT_S


def with_a_queue(length, **spec):
    """Return a node with one slot and `length` prefetched tasks, and its first launch."""
    node = Node(**spec)
    tasks = [rank(f"t{number}", ahead=number > 0) for number in range(1 + length)]
    [launch] = only(Launch, node.welcome(0, *tasks))
    return node, launch


def causes(effects):
    reports = only(StatusReport, effects)
    return {
        report.key: report.end.cause for report in reports for report in report.ranks if report.end
    }


def test_a_prefetched_task_starts_when_a_slot_is_free_and_no_sooner():
    node, first = with_a_queue(2)
    node.core.on_started(first.assignment.key, RankStart(), 0)
    assert not only(Launch, node.core.flush(0.01))

    node.core.on_ended("t0.0", EXITED, 0.02)
    assert [launch.assignment.key for launch in only(Launch, node.core.flush(0.02))] == ["t1.0"]


def test_tasks_behind_a_long_one_are_given_back():
    node, _ = with_a_queue(2)
    assert causes(node.core.flush(QUEUE_TIMEOUT_S - 0.01)) == {}
    assert causes(node.core.flush(QUEUE_TIMEOUT_S)) == {
        "t1.0": Cause.RETURNED,
        "t2.0": Cause.RETURNED,
    }


def test_what_a_batch_does_not_reach_is_given_back_and_the_next_is_shorter():
    node, batch = with_a_queue(40)
    assert [it.token for it in batch.batched] == [f"t{number}" for number in range(1, 8)]

    node.core.on_batch_settled("t0.0", 1, 0.01)
    node.core.on_ended("t0.0", EXITED, 0.01)
    node.core.on_ended("t1.0", EXITED, 0.01)
    effects = node.core.flush(0.02)

    returned = {f"t{number}.0": Cause.RETURNED for number in range(2, 8)}
    assert causes(effects) == {"t0.0": Cause.EXIT, "t1.0": Cause.EXIT} | returned
    [following] = only(Launch, effects)
    assert (following.assignment.token, len(following.batched)) == ("t8", 3)


def test_an_agent_that_leaves_gives_its_prefetched_tasks_back_at_once():
    node, _ = with_a_queue(2)
    node.core.leave(evict=False, now=0.01)
    assert causes(node.core.flush(0.01)) == {"t1.0": Cause.RETURNED, "t2.0": Cause.RETURNED}


@pytest.mark.parametrize("fields", [{"stdin": True}, {"results": ["out"]}])
def test_a_task_that_needs_the_agent_while_it_runs_or_ends_is_launched_alone(fields):
    assert with_a_queue(40, **fields)[1].batched == ()


@pytest.mark.parametrize("fields", [{"packages": "six"}, {"checkpoint_dir": "/shared"}])
def test_a_task_with_inputs_is_prepared_and_then_launched_alone(fields):
    node = Node(**fields)
    effects = node.welcome(0, *(rank(f"t{n}", ahead=n > 0) for n in range(41)))
    assert [type(effect) for effect in only(Prepare | Launch, effects)] == [Prepare]

    node.core.on_prepared("t0.0", None, 0)
    assert [launch.batched for launch in only(Launch, node.core.flush(0))] == [()]


def test_a_batch_leaves_out_a_task_that_must_restore_a_checkpoint():
    tasks = [rank(f"t{n}", ahead=n > 0, checkpoint="ref" if n == 2 else None) for n in range(41)]
    [launch] = only(Launch, Node().welcome(0, *tasks))

    assert [task.token for task in launch.batched][:2] == ["t1", "t3"]
