"""Real keepers, under an agent that dies at an awkward moment."""

import asyncio
import marshal
import math

import pytest

from volery.messages.profile import Profile
from volery.messages.protocol import Cause
from volery_services.agent.isolation.cgroups import Cgroups
from volery_services.agent.isolation.tenancy import Premises, Terms
from volery_services.agent.keeper import files
from volery_services.agent.launch import launch_specs
from volery_services.agent.pool import strays
from volery_services.agent.pool.keeper_pool import Pool
from volery_services.agent.settings import AgentSettings


def pool_in(folder):
    return Pool(folder / "keepers", Premises(folder, Terms()), Cgroups())


@pytest.fixture
def order(tmp_path):
    profile = Profile(host="h", address="127.0.0.1", millicpus=1, memory_bytes=1)
    settings = AgentSettings("n", tmp_path, profile, cache_bytes=0)
    return lambda marker: launch_specs.for_check("true", None, 60, settings).order(marker)


@pytest.mark.parametrize("keeper_has_left", [True, False])
async def test_an_order_that_never_ran_does_not_inherit_the_last_ones_success(
    tmp_path, order, keeper_has_left
):
    pool = pool_in(tmp_path)
    (slot := pool.take()).run(order("first"), math.inf)
    assert (await pool.see_to_end(slot)).exit_code == 0
    second = slot.order | order("second")
    await pool.release(slot)
    (slot.folder / files.ORDER).write_bytes(marshal.dumps(second))
    while keeper_has_left and not (slot.folder / files.END).exists():
        slot.disconnect()
        await asyncio.sleep(0.01)

    [inherited] = (successor := pool_in(tmp_path)).inherit()

    assert (await successor.see_to_end(inherited)).cause is Cause.RETURNED
    await successor.release(inherited)
    await pool.close()


async def test_a_successor_finds_a_ranks_processes_even_without_their_marker(tmp_path, order):
    pool = pool_in(tmp_path)
    changes = {"argv": ["sleep", "200"], "dies_with_agent": False, "env": {}}
    (slot := pool.take()).run(order("old") | changes, math.inf)
    pid = (await slot.next_status())["pid"]
    slot.close()

    [inherited] = (successor := pool_in(tmp_path)).inherit()
    found = strays.processes_of([inherited])

    inherited.send(files.KILL, Cause.STOPPED.value)
    assert (await successor.see_to_end(inherited)).cause is Cause.STOPPED
    assert [process.pid for process in found["old"]] == [pid]
    await successor.release(inherited)


async def test_an_empty_program_name_fails_the_task_and_not_its_keeper(tmp_path, order):
    pool = pool_in(tmp_path)
    (slot := pool.take()).run(order("empty") | {"argv": [""]}, math.inf)

    assert (await pool.see_to_end(slot)).cause is Cause.UNSTARTABLE
    await pool.release(slot)
    await pool.close()
