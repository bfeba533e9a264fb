"""A burst of tiny tasks costs a node nothing."""

import pytest

from tests.support.waiting import eventually


@pytest.mark.alone
def test_four_hundred_tasks_start_at_once_and_the_node_lives(cluster):
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", cpus=2)
    job = cluster.client.submit(["sleep", "600"], cpus=0.001, array="1-400", requeues=0)

    def settled():
        tasks = cluster.client.status(job).tasks
        return not (tasks["queued"] or tasks["scheduled"]) and tasks

    assert eventually(settled, timeout_s=120)["running"] == 400
    cluster.client.cancel(job)
    assert cluster.client.wait(job).tasks["cancelled"] == 400


def test_without_cgroups_a_task_yields_to_its_agent_and_a_small_one_more_so(cluster):
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a", cpus=2, env={"VOLERY_CGROUP": "off"})
    agent = cluster["a"].process.nice()
    script = f'until [ "$(nice)" != {agent} ]; do sleep 0.05; done; sleep 0.1; nice'

    jobs = [cluster.client.submit(script=script, cpus=cpus) for cpus in (1, 0.5)]

    found = [int(cluster.output(job, follow=True)) for job in jobs]
    assert found == [min(agent + more, 19) for more in (10, 13)]
