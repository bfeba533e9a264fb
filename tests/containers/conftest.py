import pytest

from tests.containers.stack import Stack, why_no_engine


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    if reason := why_no_engine():
        pytest.skip(f"no Docker engine with Compose (`make test-compose` starts one): {reason}")
    stack = Stack(tmp_path_factory.mktemp("compose"))
    try:
        stack.start()
        yield stack
    finally:
        print(stack.compose("logs", "--tail", "30"))
        stack.remove()
