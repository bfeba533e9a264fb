import pytest

from tests.cluster.agent.isolation.team import a_team


@pytest.fixture(scope="session")
def team(tmp_path_factory):
    with a_team(tmp_path_factory.mktemp("team")) as team:
        yield team
