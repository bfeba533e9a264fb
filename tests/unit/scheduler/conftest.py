import pytest

from tests.support.bench import Bench


@pytest.fixture
def cluster_of():
    """Makes benches, and checks afterwards that each one's log and snapshot tell its state."""
    benches = []

    def make(*nodes, **options):
        benches.append(Bench(*nodes, **options))
        return benches[-1]

    yield make
    for bench in benches:
        bench.check()
