from volery.messages.detection import WatchedNodes
from volery.messages.protocol import Heartbeat, HeartbeatAck, Rejoin
from volery.messages.timing import Timing
from volery_services.detector.core import Detector


class DetectorBench:
    def __init__(self, *nodes):
        self.now = 0.0
        self.late = {}
        self.detector = Detector(self.now)
        self.watch_nodes(**dict.fromkeys(nodes, 1))

    def watch_nodes(self, **epochs):
        self.detector.on_watched_nodes(
            WatchedNodes(timing=Timing(), epochs=epochs, whole=True), self.now
        )

    def beat(self, node, epoch=1):
        return self.detector.on_heartbeat(node, Heartbeat(epoch=epoch, sent_at=7), self.now)

    def run(self, seconds):
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            if verdicts := self.detector.tick(self.now):
                self.late = {silence.node: silence.silent_s for silence in verdicts.late}


def test_only_the_silent_node_is_late_and_a_heartbeat_clears_it():
    bench = DetectorBench("a", "b")
    for _ in range(6):
        assert bench.beat("a") == HeartbeatAck(epoch=1, sent_at=7)
        bench.run(1)
    assert list(bench.late) == ["b"]
    assert 5.6 < bench.late["b"] < 6.01

    bench.beat("b")
    bench.run(0.1)
    assert bench.late == {}


def test_a_node_with_a_jittery_history_is_given_longer():
    bench = DetectorBench("steady", "jittery")
    for second in range(61):
        bench.beat("steady")
        if second % 4 in (0, 3):
            bench.beat("jittery")
        bench.run(1)
    bench.run(1.5)
    assert list(bench.late) == ["steady"]

    bench.run(1.6)
    assert set(bench.late) == {"steady", "jittery"}


def test_its_own_stall_is_not_taken_for_silence():
    bench = DetectorBench("a")
    bench.now += 30
    bench.run(1.5)

    assert bench.late == {}


def test_restarting_the_count_does_not_revive_a_late_node():
    bench = DetectorBench("a")
    bench.run(4)
    bench.detector.doubt_self(bench.now)
    bench.run(1)

    assert bench.late["a"] <= 1.01


def test_a_heartbeat_from_an_older_epoch_renews_nothing():
    bench = DetectorBench("a")
    bench.run(4)
    bench.watch_nodes(a=2)
    for _ in range(3):
        assert bench.beat("a", epoch=1) == Rejoin(epoch=1)
        bench.run(1)

    assert 2.6 < bench.late["a"] < 3.01


def test_a_node_that_is_no_longer_watched_gets_no_verdict():
    bench = DetectorBench("a")
    bench.run(6)
    bench.watch_nodes()
    bench.run(0.1)

    assert bench.late == {}


def test_a_node_that_the_log_has_lost_must_rejoin_but_one_that_just_joined_need_not():
    bench = DetectorBench()
    bench.detector.on_watched_nodes(
        WatchedNodes(timing=Timing(), epochs={}, whole=True, last_epoch=5), 0
    )

    assert bench.beat("lost", epoch=5) == Rejoin(epoch=5)
    assert bench.beat("new", epoch=6) == HeartbeatAck(epoch=6, sent_at=7)
