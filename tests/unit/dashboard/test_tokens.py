from volery.limits import SESSIONS_PER_USER
from volery_services.dashboard.web.messages import Login
from volery_services.dashboard.web.tokens import Passes

LAB, CI = Login(user="lab", password="p"), Login(user="ci", password="p")


def test_a_pass_runs_out():
    passes = Passes(last_s=10)
    passes.issue("token", LAB, now=0)

    assert [passes.holder("token", now) for now in (9, 10)] == [LAB, None]


def test_a_user_with_too_many_loses_their_own_oldest_and_nobody_elses():
    passes = Passes(last_s=10)
    passes.issue("other", CI, 0)
    for number in range(SESSIONS_PER_USER + 1):
        passes.issue(str(number), LAB, 0)

    assert [passes.holder(token, 0) for token in ("other", "0", "1")] == [CI, None, LAB]


def test_all_users_together_are_bounded(monkeypatch):
    monkeypatch.setattr("volery.limits.SESSIONS", 3)
    passes = Passes(last_s=10)
    for number in range(4):
        passes.issue(str(number), Login(user=f"u{number}", password="p"), 0)

    assert [bool(passes.holder(token, 0)) for token in ("0", "1")] == [False, True]


def test_a_refused_password_ends_only_the_passes_that_were_made_with_it():
    passes, wrong = Passes(last_s=10), Login(user="lab", password="old")
    passes.issue("old", wrong, 0)
    passes.issue("new", LAB, 0)

    passes.prune(0, refused=wrong)

    assert [passes.holder(token, 0) for token in ("old", "new")] == [None, LAB]
