import asyncio

from volery_services.agent.runner.folder_watch import FolderWatch


async def test_a_write_wakes_only_the_watcher_of_its_folder(tmp_path):
    watch, (busy, quiet) = FolderWatch(), (tmp_path / "busy", tmp_path / "quiet")
    busy.mkdir()
    quiet.mkdir()

    with watch.watching(quiet) as quiet_write:
        waiting = asyncio.ensure_future(quiet_write())
        for _ in range(3):
            with watch.watching(busy) as busy_write:
                (busy / "stdout").write_text("before the wait begins")
                await asyncio.wait_for(busy_write(), 20)
        assert not waiting.done()
        waiting.cancel()


async def test_a_folder_that_cannot_be_watched_is_polled(tmp_path):
    with FolderWatch().watching(tmp_path / "gone") as next_write:
        await asyncio.wait_for(next_write(), 20)
