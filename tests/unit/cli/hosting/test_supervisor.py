"""The supervisor, with shell scripts in place of the services."""

import asyncio
import os

import pytest

from tests.support.waiting import eventually
from volery import VoleryError
from volery_services.cli.hosting.supervisor import ChildCommand, Supervisor


@pytest.fixture
def notes(tmp_path):
    """A file to which each child appends what happens to it."""
    (path := tmp_path / "notes").touch()
    return path


def start(supervisor, notes, restarts=True, **scripts):
    commands = [ChildCommand(name, ["sh", "-c", s], {}, restarts) for name, s in scripts.items()]
    supervisor.start_processes(commands, {**os.environ, "NOTES": str(notes)})


def service(name, stop_s=0):
    on_term = f"sleep {stop_s}; echo stop-{name} >> $NOTES; exit"
    return f"trap '{on_term}' TERM; echo start-{name} >> $NOTES; while :; do sleep 0.02; done"


async def test_a_child_that_cannot_start_has_the_others_stopped_in_reverse_order(notes):
    fails = "until [ $(wc -l < $NOTES) = 2 ]; do sleep 0.02; done; exit 1"

    async with Supervisor() as supervisor:
        start(supervisor, notes, scheduler=service("scheduler"), dashboard=fails)
        start(supervisor, notes, agent=service("agent", stop_s=0.2))
        with pytest.raises(VoleryError, match="the dashboard could not start"):
            await supervisor.wait_for_any()

    assert notes.read_text().split()[2:] == ["stop-agent", "stop-scheduler"]


async def test_a_killed_service_is_restarted_and_a_killed_agent_is_not(notes):
    async with Supervisor() as supervisor:
        start(supervisor, notes, restarts=False, agent="echo agent >> $NOTES; kill -9 $$")
        start(supervisor, notes, store="echo store >> $NOTES; kill -9 $$")
        waiting = asyncio.create_task(supervisor.wait_for_any())
        await asyncio.to_thread(
            eventually, lambda: notes.read_text().partition("agent")[2].count("store") >= 4
        )

        assert not waiting.done()
        waiting.cancel()

    assert notes.read_text().count("agent") == 1
