"""Tasks so short that they are prefetched, and that a keeper runs several in a row."""

import signal
from collections import Counter

import pytest

from tests.support import processes
from tests.support.waiting import eventually

TASKS = 400
ALL = [str(task) for task in range(1, TASKS + 1)]


def submit(cluster, script, tasks=TASKS, **fields):
    return cluster.client.submit(["sh", "-c", script], array=f"1-{tasks}", **fields)


def counts(status):
    return +Counter(status.tasks)


def test_each_has_its_own_index_output_and_exit_code(shared):
    script = 'echo "$VOLERY_TASK_ID"; [ $((VOLERY_TASK_ID % 100)) != 0 ]'
    status = shared.client.wait(job := submit(shared, script))
    assert counts(status) == {"completed": TASKS - 4, "failed": 4}
    said = {str(chunk.task): chunk.data.decode() for chunk in shared.client.logs(job)}
    assert said == {task: f"{task}\n" for task in ALL}


def test_none_finds_what_the_one_before_it_left(shared):
    script = '[ -z "$(ls -A "$VOLERY_SCRATCH")" ] && touch "$VOLERY_SCRATCH/litter"'
    assert counts(shared.client.wait(submit(shared, script))) == {"completed": TASKS}


def test_tasks_prefetched_behind_one_that_turns_out_long_run_elsewhere(cluster):
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", "b")
    job = submit(cluster, '[ "$VOLERY_TASK_ID" != 100 ] || sleep 600')
    eventually(lambda: counts(cluster.client.status(job)) == {"completed": TASKS - 1, "running": 1})
    assert {attempt.attempt for attempt in cluster.client.status(job).attempts} == {1}


@pytest.mark.parametrize("victim", ["agent", "keepers"])
@pytest.mark.slow
def test_none_is_lost_when_its_node_loses_a_process(cluster, tmp_path, victim):
    (ran := tmp_path / "ran").touch()
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a")
    job = submit(cluster, f'echo "$VOLERY_TASK_ID $VOLERY_ATTEMPT" >>{ran}', tasks=5 * TASKS)
    eventually(lambda: len(ran.read_text().splitlines()) > TASKS, every_s=0.01)
    if victim == "agent":
        cluster["a"].kill()
        cluster["a"].start()
    else:
        processes.send(cluster["a"].process.children(), signal.SIGKILL)
    assert counts(cluster.client.wait(job)) == {"completed": 5 * TASKS}
    runs = Counter(ran.read_text().splitlines())
    assert len({run.split()[0] for run in runs}) == 5 * TASKS
    assert max(runs.values()) == 1
