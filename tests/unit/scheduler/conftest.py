import pytest

from tests.support.bench import Bench
from tests.support.rights import add_user


@pytest.fixture
def cluster_of():
    """Make benches, and check afterwards that each log and snapshot gives the same state."""
    benches = []

    def make(*nodes, **options):
        benches.append(Bench(*nodes, **options))
        return benches[-1]

    yield make
    for bench in benches:
        bench.check()


@pytest.fixture
def team(cluster_of):
    """Two nodes, the first admin alice, another admin, ada, and the users bob and eve."""
    bench = cluster_of("a", "b", cpus=4, memory=8 << 30, gpus=2)
    add_user(bench, "ada", admin=True)
    add_user(bench, "bob")
    add_user(bench, "eve")
    return bench
