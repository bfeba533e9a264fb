import shutil
from types import SimpleNamespace

from volery_services.agent.node import unstored


def test_results_are_measured_again_only_if_they_have_changed_or_would_free_enough(
    tmp_path, monkeypatch
):
    def make_room(wanted):
        walked.clear()
        unstored._make_room(tmp_path, wanted, measured)
        return sorted(walked)

    walked, measured = [], {}
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    monkeypatch.setattr(unstored.capacity, "bytes_on_disk", lambda it: walked.append(it.name) or 10)
    (tmp_path / "ann.1").mkdir()
    assert (make_room(100), make_room(100)) == (["ann.1"], [])

    (tmp_path / "bob.1").mkdir()
    assert (make_room(100), make_room(100)) == (["ann.1", "bob.1"], [])

    make_room(20)
    assert not any(tmp_path.iterdir())
