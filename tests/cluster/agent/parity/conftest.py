import functools

import pytest

from tests.cluster.agent.parity.kit import in_a_shell


@pytest.fixture
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "my project").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def sh(shared, here):
    return functools.partial(in_a_shell, shared, here)
