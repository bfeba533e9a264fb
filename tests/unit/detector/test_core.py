from volery.messages.protocol import Heartbeat, HeartbeatAck, Rejoin, WatchedNodes
from volery.messages.timing import Timing
from volery_services.detector.core import Detector


class Watching:
    def __init__(self, *nodes):
        self.now = 0.0
        self.late = {}
        self.detector = Detector(self.now)
        self.roster(**dict.fromkeys(nodes, 1))

    def roster(self, **epochs):
        self.detector.on_roster(WatchedNodes(timing=Timing(), epochs=epochs, whole=True), self.now)

    def beat(self, node, epoch=1):
        return self.detector.on_heartbeat(node, Heartbeat(epoch=epoch, sent_at=7), self.now)

    def run(self, seconds):
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            if verdicts := self.detector.tick(self.now):
                self.late = {silence.node: silence.silent_s for silence in verdicts.late}


def test_only_the_silent_node_is_late_and_a_heartbeat_clears_it():
    watch = Watching("a", "b")
    for _ in range(6):
        assert watch.beat("a") == HeartbeatAck(epoch=1, sent_at=7)
        watch.run(1)
    assert list(watch.late) == ["b"]
    assert 5.6 < watch.late["b"] < 6.01

    watch.beat("b")
    watch.run(0.1)
    assert watch.late == {}


def test_a_node_with_a_jittery_history_is_given_longer():
    watch = Watching("steady", "jittery")
    for second in range(61):
        watch.beat("steady")
        if second % 4 in (0, 3):
            watch.beat("jittery")
        watch.run(1)
    watch.run(1.5)
    assert list(watch.late) == ["steady"]

    watch.run(1.6)
    assert set(watch.late) == {"steady", "jittery"}


def test_its_own_stall_is_not_taken_for_silence():
    watch = Watching("a")
    watch.now += 30
    watch.run(1.5)

    assert watch.late == {}


def test_doubt_restarts_the_count_without_reviving_a_late_node():
    watch = Watching("a")
    watch.run(4)
    watch.detector.doubt_self(watch.now)
    watch.run(1)

    assert watch.late["a"] <= 1.01


def test_a_heartbeat_from_an_older_epoch_renews_nothing():
    watch = Watching("a")
    watch.run(4)
    watch.roster(a=2)
    for _ in range(3):
        assert watch.beat("a", epoch=1) == Rejoin(epoch=1)
        watch.run(1)

    assert 2.6 < watch.late["a"] < 3.01


def test_a_node_that_leaves_the_roster_is_no_longer_judged():
    watch = Watching("a")
    watch.run(6)
    watch.roster()
    watch.run(0.1)

    assert watch.late == {}


def test_a_node_that_the_log_has_lost_must_rejoin_but_one_that_just_joined_need_not():
    watch = Watching()
    watch.detector.on_roster(WatchedNodes(timing=Timing(), epochs={}, whole=True, last_epoch=5), 0)

    assert watch.beat("lost", epoch=5) == Rejoin(epoch=5)
    assert watch.beat("new", epoch=6) == HeartbeatAck(epoch=6, sent_at=7)
