"""What a job's status says about the work on its files."""

import asyncio

from volery_services.agent.files.activity import Activity


async def test_quick_work_says_nothing():
    with Activity((said := []).append).step("fetching its files") as step:
        step.on_progress("fetching", 1, 2)
        await asyncio.sleep(0)

    assert said == []


async def test_slow_work_shows_its_progress_before_a_warning_and_then_clears():
    said = asyncio.Queue()
    activity = Activity(said.put_nowait)
    activity.warn("checkpoint 1 was not stored")

    with activity.step("fetching its files"):
        activity.on_progress("fetching", 1 << 20, 20 << 20)
        seen = [await said.get(), await said.get()]
    activity.warn("")

    assert [*seen, said.get_nowait(), said.get_nowait()] == [
        "checkpoint 1 was not stored",
        "fetching its files: 1 MiB of 20 MiB; checkpoint 1 was not stored",
        "checkpoint 1 was not stored",
        "",
    ]
