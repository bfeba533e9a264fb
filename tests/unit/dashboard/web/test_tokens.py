from volery.limits import SESSIONS_PER_USER
from volery_services.dashboard.web.messages import LoginRequest
from volery_services.dashboard.web.tokens import TokenTable

LAB, CI = LoginRequest(user="lab", password="p"), LoginRequest(user="ci", password="p")


def test_a_token_expires():
    table = TokenTable(life_s=10)
    table.issue("token", LAB, now=0)

    assert [table.login_of("token", now) for now in (9, 10)] == [LAB, None]


def test_a_user_with_too_many_loses_their_own_oldest_and_nobody_elses():
    table = TokenTable(life_s=10)
    table.issue("other", CI, 0)
    for number in range(SESSIONS_PER_USER + 1):
        table.issue(str(number), LAB, 0)

    assert [table.login_of(token, 0) for token in ("other", "0", "1")] == [CI, None, LAB]


def test_all_users_together_are_bounded(monkeypatch):
    monkeypatch.setattr("volery.limits.SESSIONS", 3)
    table = TokenTable(life_s=10)
    for number in range(4):
        table.issue(str(number), LoginRequest(user=f"u{number}", password="p"), 0)

    assert [bool(table.login_of(token, 0)) for token in ("0", "1")] == [False, True]


def test_a_refused_password_ends_only_the_tokens_that_were_made_with_it():
    table, wrong = TokenTable(life_s=10), LoginRequest(user="lab", password="old")
    table.issue("old", wrong, 0)
    table.issue("new", LAB, 0)

    table.prune(0, refused=wrong)

    assert [table.login_of(token, 0) for token in ("old", "new")] == [None, LAB]
