"""The server that `volery install-server` downloads runs a cluster."""

import stat
from pathlib import Path

import pytest

from tests.support.commands import volery
from tests.unit.bus.install.sources import fresh_machine
from volery_services.bus import program
from volery_services.bus.program import find_program, version_of

pytestmark = pytest.mark.slow


@pytest.fixture
def real_server():
    return Path(find_program())


@pytest.fixture
def machine(tmp_path, monkeypatch, real_server):
    with fresh_machine(tmp_path, monkeypatch) as machine:
        yield machine


def test_the_release_is_downloaded_and_then_runs_the_bus(machine, real_server, cluster, capsys):
    machine.publish(real_server.read_bytes())
    assert find_program() == str(machine.system)

    volery(machine.home, "install-server")

    assert capsys.readouterr().out == f"{machine.installed}\n"
    assert find_program() == str(machine.installed)
    assert stat.S_IMODE(machine.installed.stat().st_mode) == 0o755
    assert version_of(machine.system) == (2, 9, 10)
    cluster.env[program.VARIABLE] = find_program()
    cluster.start_control_plane("scheduler")
    assert cluster.add_user("ann").exists()
