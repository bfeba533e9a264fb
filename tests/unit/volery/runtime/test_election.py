from volery.runtime.election import LEASE_S, TAKEOVER_S, Candidate, LeaderRecord


def test_a_standby_takes_over_only_after_the_leaders_lease_has_ended():
    leader, standby = Candidate("old"), Candidate("new")
    leader.wrote(1, sent_at=10, now=10.4)
    standby.saw(1, LeaderRecord(holder="old"), now=10)
    standby.saw(1, LeaderRecord(holder="old"), now=12)

    assert leader.leads(10 + LEASE_S - 0.01)
    assert not leader.leads(10 + LEASE_S)
    assert not standby.should_write(10 + LEASE_S)
    assert standby.should_write(10 + TAKEOVER_S)


def test_each_renewal_restarts_the_standbys_wait():
    standby = Candidate("new")
    standby.saw(1, LeaderRecord(holder="old"), now=0)
    standby.saw(2, LeaderRecord(holder="old"), now=2)

    assert not standby.should_write(TAKEOVER_S + 1)


def test_nobody_waits_for_a_leader_that_has_resigned():
    standby = Candidate("new")
    standby.saw(5, LeaderRecord(holder=None), now=0)

    assert standby.should_write(0)


def test_a_renewal_after_a_lapse_begins_a_new_term():
    leader = Candidate("old")
    leader.wrote(1, sent_at=0, now=0)
    leader.wrote(2, sent_at=1, now=1)
    assert leader.term == 1

    leader.wrote(3, sent_at=2, now=1 + LEASE_S)
    assert leader.term == 2


def test_a_leader_that_reads_another_name_stands_by():
    leader = Candidate("old")
    leader.wrote(1, sent_at=0, now=0)
    leader.saw(2, LeaderRecord(holder="new"), now=1)

    assert not leader.leads(1)
    assert not leader.should_write(1)
