import pytest

from tests.support.rights import add_user
from tests.unit.scheduler.conftest import cluster_of

__all__ = ["cluster_of"]


@pytest.fixture
def team(cluster_of):
    """Two nodes, the first admin alice, another admin, ada, and the users bob and eve."""
    bench = cluster_of("a", "b", cpus=4, memory=8 << 30, gpus=2)
    add_user(bench, "ada", admin=True)
    add_user(bench, "bob")
    add_user(bench, "eve")
    return bench
