import asyncio

import pytest

from volery.errors import VoleryError
from volery.transport.retries import Outage

AWAY = VoleryError("unavailable", "nobody answers")


async def test_requests_try_one_at_a_time_in_an_outage_and_all_go_once_it_is_over():
    (outage := Outage()).on_unavailable(AWAY)
    waiting = [asyncio.create_task(outage.turn(600)) for _ in range(1000)]

    await waiting[0]
    assert sum(task.done() for task in waiting) < 5

    outage.on_answer()
    await asyncio.wait_for(asyncio.gather(*waiting), 60)


async def test_a_request_whose_time_runs_out_gets_the_latest_error():
    (outage := Outage()).on_unavailable(AWAY)
    ahead = [asyncio.create_task(outage.turn(600)) for _ in range(1000)]
    await asyncio.sleep(0)

    with pytest.raises(VoleryError, match="nobody answers"):
        await outage.turn(0.01)
    outage.on_answer()
    await asyncio.gather(*ahead)
