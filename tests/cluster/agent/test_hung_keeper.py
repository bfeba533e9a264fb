"""A lease holds when the keeper that should enforce it is stopped and its task is not."""

import psutil
import pytest

from tests.support.ledger import Ledger
from tests.support.processes import is_alive, is_stopped
from tests.support.proxy import Proxy
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def _without_a_committee(cluster):
    """A lone node would otherwise renew its own leases."""
    cluster.configure(max_outage=0)


def test_the_agent_pauses_a_cut_off_task_and_the_keeper_later_continues_it(cluster, tmp_path):
    ledger = Ledger(tmp_path / "ledger")
    cluster.start_control_plane()
    with Proxy(cluster.port) as link:
        cluster.start_nodes("a", env={"VOLERY_URL": link.url})
        cluster.client.submit(ledger.command)
        first = ledger.wait_for(attempt=1)
        keeper = psutil.Process(first.pid).parent()
        cluster["detector"].kill()  # So that no verdict moves the task.

        keeper.suspend()
        link.cut()
        eventually(lambda: is_stopped(first.pid))

        link.heal()
        cluster["a"].wait_for_log("rejoined")
        keeper.resume()
        ledger.wait_for_more()

    assert ledger.starts() == [first]


@pytest.mark.slow
def test_a_new_agent_pauses_a_task_whose_keeper_does_not_answer(cluster, tmp_path):
    ledger = Ledger(tmp_path / "ledger")
    cluster.start_control_plane()
    cluster.start_nodes("a")
    cluster.client.submit(ledger.command, grace=600)
    first = ledger.wait_for(attempt=1)
    keeper = psutil.Process(first.pid).parent()

    keeper.suspend()
    cluster["a"].kill()
    cluster["scheduler"].kill()  # So that nobody tells the new agent whether the task is current.
    cluster["a"].start()
    eventually(lambda: is_stopped(first.pid))

    keeper.resume()
    cluster["scheduler"].start()
    ledger.wait_for_more()
    assert ledger.starts() == [first]


@pytest.mark.slow
def test_a_pause_that_is_undone_while_the_keeper_hangs_is_made_again(cluster, tmp_path):
    """This happens when a frozen host is thawed, which continues every process on it."""
    cluster.start_control_plane()
    cluster.start_nodes("a")
    ledger = Ledger(tmp_path / "ledger")
    job = cluster.client.submit(ledger.command)
    task = psutil.Process(ledger.wait_for(attempt=1).pid)
    cluster["bus"].kill()
    cluster["a"].wait_for_log("paused a rank, as its lease has lapsed")
    task.parent().suspend()
    eventually(lambda: is_stopped(task.ppid()))
    task.resume()

    eventually(lambda: is_stopped(task.pid), timeout_s=20)
    task.parent().resume()
    cluster["bus"].start()
    ledger.wait_for_more()
    ledger.finish()
    assert [attempt.state for attempt in cluster.client.wait(job).attempts] == ["completed"]


@pytest.mark.slow
def test_a_task_whose_keeper_hangs_for_good_is_cancelled(cluster, tmp_path):
    cluster.start_control_plane_as_one()
    cluster.start_nodes("a")
    ledger = Ledger(tmp_path / "ledger")
    job = cluster.client.submit(ledger.command, kill_wait=0)
    task = psutil.Process(ledger.wait_for(attempt=1).pid)
    (keeper := task.parent()).suspend()

    cluster.client.cancel(job)

    assert cluster.client.wait(job).state == "cancelled"
    assert not any(map(is_alive, (task.pid, keeper.pid)))
    assert cluster.client.wait(cluster.client.submit(["true"])).state == "completed"
