from volery_services.agent.keeper.deadlines import (
    CONTINUE,
    KILL,
    LEFTOVERS_S,
    PAUSE,
    TERMINATE,
    WARN,
    Deadlines,
    LeftoverTimer,
)


def test_a_renewal_extends_a_live_lease_and_never_revives_a_lapsed_one():
    watch = Deadlines(0, lease_until=4, kill_wait_s=10)
    watch.renew(7, now=3)
    assert watch.tick(6.9) == []
    watch.renew(11, now=7)

    assert watch.tick(7) == [PAUSE]


def test_only_a_lease_that_is_still_good_resumes():
    watch = Deadlines(0, lease_until=4, kill_wait_s=10)
    watch.tick(4)

    assert watch.resume(9, now=9) == []
    assert watch.resume(13, now=9) == [CONTINUE]
    assert watch.was_paused


def test_the_time_limit_warns_terminates_waits_and_kills():
    watch = Deadlines(0, lease_until=1000, kill_wait_s=10, time_limit_s=60, warn_after_s=45)
    actions = {now: done for now in range(100) if (done := watch.tick(now))}

    assert actions == {45: [WARN], 60: [TERMINATE], 70: [KILL]}
    assert watch.cause == "time_limit"


def test_a_pause_is_not_charged_to_the_time_limit():
    watch = Deadlines(0, lease_until=4, kill_wait_s=10, time_limit_s=10)
    watch.tick(4)
    assert watch.tick(50) == []
    watch.resume(1000, now=104)

    assert (watch.tick(109), watch.tick(110)) == ([], [TERMINATE])


def test_a_paused_rank_is_killed_without_being_continued():
    watch = Deadlines(0, lease_until=4, kill_wait_s=10)
    watch.tick(4)

    assert watch.stop("stopped", now=5) == [KILL]


def test_a_rank_that_is_stopping_still_pauses_when_its_lease_lapses():
    watch = Deadlines(0, lease_until=4, kill_wait_s=10)
    watch.stop("stopped", now=1)

    assert (watch.tick(4), watch.tick(11)) == ([PAUSE], [KILL])


def test_leftovers_get_longer_only_while_they_work_and_not_for_ever():
    def killed_at(cpu_share, cpus=1):
        leftovers = LeftoverTimer(now=0, wait_s=10, cpus=cpus, cpu_s=0)
        while not leftovers.are_out_of_time(now := leftovers.check_at, cpu_share(now)):
            pass
        return now

    assert killed_at(lambda now: 0.01 * now) == 10
    assert killed_at(lambda now: min(now, 45)) == 60
    assert killed_at(lambda now: 0.05 * now, cpus=0.05) == LEFTOVERS_S
