"""A node's cache, with no bus."""

import asyncio

import pytest

from volery_services.agent.files.cache import Cache

MEGABYTE = 1_000_000


class Builder:
    def __init__(self):
        self.count = 0
        self.may_finish = asyncio.Event()
        self.may_finish.set()

    async def __call__(self, folder):
        self.count += 1
        (folder / "data").write_bytes(bytes(MEGABYTE))
        await self.may_finish.wait()


def held(folder):
    return len(list(folder.glob("*/data")))


async def test_many_ranks_share_one_build_even_if_the_first_is_cancelled(tmp_path):
    cache, build = Cache(tmp_path, 10 * MEGABYTE), Builder()
    build.may_finish.clear()
    first, *others = (asyncio.create_task(cache.get("k", str(n), build)) for n in range(5))
    await asyncio.sleep(0)

    first.cancel()
    build.may_finish.set()

    assert len(set(await asyncio.gather(*others))) == 1
    assert (build.count, held(tmp_path)) == (2, 1)


async def test_what_was_unused_for_longest_makes_room_but_never_what_is_in_use(tmp_path):
    cache = Cache(tmp_path, 3.5 * MEGABYTE)
    await cache.get("in use", "long rank", Builder())
    for key in ("a", "b", "a", "c"):
        await cache.get(key, "short rank", Builder())
        cache.release("short rank")

    assert (list(cache.latest_first()), held(tmp_path)) == (["c", "a", "in use"], 3)


async def test_a_later_agent_keeps_what_is_whole_and_clears_the_rest(tmp_path):
    await Cache(tmp_path, 10 * MEGABYTE).get("whole", "rank", build := Builder())
    (tmp_path / "half").mkdir()
    (tmp_path / "half/data").touch()

    cache = Cache(tmp_path, 10 * MEGABYTE)
    await cache.get("whole", "rank", build)
    await cache.get("new", "rank", build)

    assert (build.count, held(tmp_path)) == (2, 2)


async def test_a_failed_build_leaves_nothing(tmp_path):
    async def fail(folder):
        await Builder()(folder)
        raise OSError

    with pytest.raises(OSError):  # noqa: PT011
        await Cache(tmp_path, MEGABYTE).get("k", "rank", fail)
    assert list(tmp_path.iterdir()) == []
