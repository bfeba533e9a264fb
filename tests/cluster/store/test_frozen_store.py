import signal

import pytest

from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def test_a_standby_store_takes_over_from_a_frozen_one(cluster):
    cluster.start_control_plane()
    cluster["store"].wait_for_log("leading")
    standby = cluster.start("standby", "serve", "store")
    cluster.start_nodes("a")

    cluster["store"].signal(signal.SIGSTOP)
    job = cluster.client.submit(["echo", "kept"])

    assert cluster.client.wait(job).state == "completed"
    assert cluster.output(job) == b"kept\n"
    assert standby.leads
    cluster["store"].signal(signal.SIGCONT)
    eventually(lambda: not cluster["store"].leads)
