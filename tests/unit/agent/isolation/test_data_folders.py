"""A volume that jobs wrote under one shared account is opened to the users' own accounts."""

import os

import pytest

from tests.support.files import lay_out
from volery_services.agent.isolation.data_folders import open_to_all_users

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

SHARED, ADMIN, SOMEBODY = 10001, 20000, 1234


def rights(path):
    status = path.lstat()
    return status.st_uid, status.st_gid, status.st_mode & 0o7777


def give(path, uid, mode, gid=None):
    os.chown(path, uid, uid if gid is None else gid)
    path.chmod(mode)


def test_only_what_the_shared_account_owns_is_handed_over(tmp_path):
    data = lay_out(tmp_path / "data", {"old/file": "", "theirs": ""})
    (outside := tmp_path / "outside").touch()
    (data / "link").symlink_to(outside)
    os.chown(data / "link", SHARED, SHARED, follow_symlinks=False)
    for path, mode in ((data, 0o755), (data / "old", 0o700), (data / "old/file", 0o644)):
        give(path, SHARED, mode)
    give(outside, SHARED, 0o600)
    give(data / "theirs", SOMEBODY, 0o600)

    open_to_all_users(str(data), SHARED, ADMIN)

    assert rights(data) == (ADMIN, SHARED, 0o1775)
    assert rights(data / "old") == (ADMIN, SHARED, 0o1770)
    assert rights(data / "old/file") == (ADMIN, SHARED, 0o664)
    assert rights(data / "theirs") == (SOMEBODY, SOMEBODY, 0o600)
    assert rights(outside) == (SHARED, SHARED, 0o600)


@pytest.mark.parametrize(
    ("before", "files", "after"),
    [
        ((0, 0, 0o755), {}, (ADMIN, SHARED, 0o1775)),
        ((0, SHARED, 0o2775), {"file": ""}, (ADMIN, SHARED, 0o1775)),
        ((0, 0, 0o755), {"file": ""}, (0, 0, 0o755)),
        ((SOMEBODY, SOMEBODY, 0o777), {}, (SOMEBODY, SOMEBODY, 0o777)),
    ],
    ids=["new", "of a pod's group", "root's data", "a person's"],
)
def test_the_volume_itself_is_opened_only_if_it_is_new_or_was_the_jobs(
    tmp_path, before, files, after
):
    uid, gid, mode = before
    give(lay_out(tmp_path, files), uid, mode, gid)

    open_to_all_users(str(tmp_path), SHARED, ADMIN)

    assert rights(tmp_path) == after
