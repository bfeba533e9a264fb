"""Which account a user's jobs get, and the settings that decide it."""

import os
import pwd

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.files import refusal
from volery import VoleryError
from volery.messages.protocol import JobDescriptor
from volery.messages.stored_job import StoredJob
from volery_services.agent.isolation import accounts
from volery_services.agent.isolation.tenancy import IsolationSettings
from volery_services.agent.runner.lookups import AccountLookups
from volery_services.cli.hosting.settings import Settings
from volery_services.scheduler.state.directory import UNLISTED

NUMBER = st.sampled_from([0, 1, 999, 1000, 2**32 - 1, 2**32, 2**32 + 1000]) | st.integers(0, 2**33)


@given(st.builds("{}:{}".format, NUMBER, NUMBER) | NUMBER.map(str) | st.text() | st.just("root"))
def test_no_spelling_of_an_account_gives_the_systems_rights(account):
    if not refusal(accounts.named, "alice", account, 1000):
        uid, gid, _ = accounts.named("alice", account, 1000).ids
        assert 1000 <= uid < 2**32 - 1
        assert 0 < gid < 2**32 - 1


def test_root_takes_both_a_named_account_and_the_nodes_consent():
    assert "`min_uid` is 1000" in refusal(accounts.named, "alice", "root", 1000).message
    assert accounts.named("alice", "root", 0).ids[:2] == (0, 0)


def test_a_guest_never_borrows_an_account_of_the_machine():
    taken = max(pwd.getpwall(), key=lambda entry: entry.pw_uid)

    assert f"is {taken.pw_name}'s" in refusal(accounts.guest, "alice", taken.pw_uid).message
    assert accounts.guest("root", taken.pw_uid + 1).ids == (taken.pw_uid + 1, taken.pw_uid + 1, ())


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
async def test_a_job_follows_its_latest_descriptor_and_an_unlisted_user_is_no_guest():
    lookups = AccountLookups(IsolationSettings("auto"))
    job = JobDescriptor(
        id=1, token="t", user="alice", spec=StoredJob(command=["true"]), personal=True
    )

    async def account_with(**changes):
        return (await lookups.of(job.model_copy(update=changes)))[0]

    assert await account_with() is None
    assert (await account_with(account="61001:61002")).ids == (61001, 61002, ())
    with pytest.raises(VoleryError, match="volery user add alice --inherit"):
        await account_with(personal=False, user_number=UNLISTED)


def test_folders_to_hide_are_a_list_or_like_a_path(tmp_path, monkeypatch):
    (tmp_path / "volery.toml").write_text('hide = ["/a b"]\r\n', encoding="utf-8-sig")
    assert Settings.load(tmp_path).hide == ["/a b"]

    monkeypatch.setenv("VOLERY_HIDE", "/a::/b")
    assert Settings.load(tmp_path).hide == ["/a", "/b"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hide", "/"),
        ("hide", "relative"),
        ("run_as", "root"),
        ("guest_uid", "0"),
        ("work_dir", "relative"),
        ("cgroup", "on"),
        ("cgroup", "/../../tmp"),
    ],
)
def test_an_unsafe_setting_is_refused_by_name(tmp_path, monkeypatch, name, value):
    monkeypatch.setenv(f"VOLERY_{name.upper()}", value)

    assert name in refusal(Settings.load, tmp_path).message
