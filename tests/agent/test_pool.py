"""Real keepers, under an agent that dies at an awkward moment."""

import asyncio
import marshal
import math

import pytest

from volery.protocol import Cause, Profile
from volery_services.agent import orders
from volery_services.agent.keeper import files
from volery_services.agent.pool import Pool
from volery_services.agent.settings import AgentSettings


async def end_of(pool, slot):
    while (status := await slot.next_status()) and not status["end"]:
        pass
    return await pool.end_of(slot, status)


@pytest.fixture
def order(tmp_path):
    profile = Profile(host="h", address="127.0.0.1", millicpus=1, memory_bytes=1)
    settings = AgentSettings("n", tmp_path, profile, cache_bytes=0)
    return lambda marker: orders.for_check("true", None, 60, marker, settings)


@pytest.mark.parametrize("keeper_has_left", [True, False])
async def test_an_order_that_never_ran_does_not_inherit_the_last_ones_success(
    tmp_path, order, keeper_has_left
):
    pool = Pool(tmp_path)
    (slot := pool.take()).run(order("first"), math.inf)
    assert (await end_of(pool, slot)).exit_code == 0
    await pool.release(slot)
    (slot.folder / files.ORDER).write_bytes(marshal.dumps(order("second")))
    while keeper_has_left and not (slot.folder / files.END).exists():
        slot.disconnect()
        await asyncio.sleep(0.01)

    [inherited] = (successor := Pool(tmp_path)).inherit()

    assert (await end_of(successor, inherited)).cause is Cause.RETURNED
    await successor.release(inherited)
    pool.close()


async def test_an_empty_program_name_fails_the_task_and_not_its_keeper(tmp_path, order):
    pool = Pool(tmp_path)
    (slot := pool.take()).run(order("empty") | {"argv": [""]}, math.inf)

    assert (await end_of(pool, slot)).cause is Cause.UNSTARTABLE
    await pool.release(slot)
    pool.close()
