"""Tenants' folders lie where others can write, and outlast the agent that made them."""

import os

import pytest

from tests.support.files import lay_out, tree
from volery.files.unpacking import remove
from volery_services.agent.isolation.tenancy import IsolationSettings, WorkFolders

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def work_folders_in(tmp_path, work_dir="work"):
    (tmp_path / work_dir).mkdir(exist_ok=True)
    return WorkFolders(tmp_path, IsolationSettings("submitter", work_dir=tmp_path / work_dir))


@pytest.mark.parametrize("by", ["a link", "another's folder"])
def test_a_name_that_was_taken_meanwhile_is_left_alone(tmp_path, by):
    precious = lay_out(tmp_path / "precious", {"file": "kept"})
    mode = precious.stat().st_mode
    name = (first := work_folders_in(tmp_path)).open().parent
    first.close()
    if by == "a link":
        name.symlink_to(precious)
    else:
        name.mkdir()
        os.chown(name, 61001, 61001)

    keepers = (second := work_folders_in(tmp_path)).open()

    assert keepers.parent != name
    assert (tree(precious), precious.stat().st_mode) == ({"file": b"kept"}, mode)
    second.close()


def test_work_folders_that_were_removed_under_the_agent_are_not_used_again(tmp_path):
    remove(name := (work_folders := work_folders_in(tmp_path)).open().parent)
    name.mkdir()

    assert work_folders.open().parent != name
    work_folders.close()


def test_a_new_work_dir_is_used_once_no_rank_is_left_in_the_old(tmp_path):
    (rank := (first := work_folders_in(tmp_path)).open() / "rank").mkdir()
    first.close()
    second = work_folders_in(tmp_path, "new")
    assert second.keepers == rank.parent
    lay_out(second.caches, {"user/entry/file": "cached"})
    rank.rmdir()
    second.close()

    third = work_folders_in(tmp_path, "new")

    assert third.open().parents[1] == tmp_path / "new"
    assert not os.listdir(tmp_path / "work")
    third.close()


def test_a_new_work_dir_spares_the_results_that_were_set_aside_in_the_old(tmp_path):
    old = (first := work_folders_in(tmp_path)).open().parent
    lay_out(old, {"unstored/task/results/model": "weights", "caches/user/file": "cached"})
    first.close()

    work_folders_in(tmp_path, "new").close()

    assert tree(old) == {"unstored/task/results/model": b"weights"}


def test_a_link_in_place_of_another_accounts_folder_is_not_followed(tmp_path):
    precious = lay_out(tmp_path / "precious", {"file": "kept"})
    (earlier := tmp_path / "volery-earlier").symlink_to(precious)
    (tmp_path / "tenants").symlink_to(earlier)

    work_folders_in(tmp_path).close()

    assert (tree(precious), earlier.is_symlink()) == ({"file": b"kept"}, False)
