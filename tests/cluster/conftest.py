import pytest

from tests.support.cluster import Cluster
from tests.support.programs import find_old_server


@pytest.fixture
def cluster(tmp_path):
    """A home with credentials and a free port. Nothing runs until the test starts it."""
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def old_server():
    """The path of a real nats-server 2.9."""
    return find_old_server() or pytest.skip(
        "nats-server 2.9, as Debian 12 has it, is not installed"
    )


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A running cluster with nodes `a` and `b`, for tests that do it no harm."""
    with Cluster(tmp_path_factory.mktemp("shared")) as cluster:
        cluster.start_control_plane()
        cluster.start_nodes("a", "b", cpus=4)
        yield cluster


@pytest.fixture(autouse=True)
def _with_both_shared_nodes(request):
    """Earlier tests' tasks that fail once on purpose can get a node quarantined."""
    if "shared" in request.fixturenames:
        client = request.getfixturevalue("shared").client
        for node in client.nodes():
            if node.reason.startswith("quarantined"):
                client.resume(node.name)
