from volery import limits
from volery.messages.topology import ProbeTarget
from volery_services.agent.node.probe_packets import SIZE, Packet, is_genuine, peek
from volery_services.agent.node.probe_paths import PROBES_PER_S, NetworkPaths


def targets(*hosts: object, every_s: float = 2) -> list[ProbeTarget]:
    return [
        ProbeTarget(host=str(host), address="10.0.0.1", port=1, every_s=every_s) for host in hosts
    ]


def aimed(*hosts: object, every_s: float = 2) -> NetworkPaths:
    paths = NetworkPaths("me", first_nonce=0)
    paths.set_targets(targets(*hosts, every_s=every_s), now=0)
    return paths


def answer(paths: NetworkPaths, now: float, rtt_us: float) -> None:
    for probe in paths.due(now):
        paths.answered(probe, rtt_us, now)


def test_noise_does_not_pass_for_distance_but_a_longer_path_does() -> None:
    paths, seen = aimed("a"), []
    for turn, rtt_us in enumerate([50, 9000, 4000, 52, 7000, 800, 810, 805, 820]):
        answer(paths, 2 * turn, rtt_us)
        seen.append(paths.samples(2 * turn)[0].rtt_us)

    assert seen == [50, 50, 50, 50, 50, 52, 52, 52, 800]


def test_our_own_stall_condemns_no_path() -> None:
    paths = aimed("a")
    answer(paths, 0, 50)

    paths.due(1000)

    assert not paths.samples(1002)[0].silent


def test_a_late_answer_counts_once() -> None:
    paths = aimed("a")
    (probe,) = paths.due(0)
    assert paths.samples(3)[0].loss == 1

    paths.answered(paths.awaited(probe.nonce), 3e6, 3)

    assert paths.samples(3)[0].loss == 0
    assert paths.awaited(probe.nonce) is None


def test_the_budget_holds_however_often_the_plan_changes() -> None:
    paths, sent = aimed(), 0
    for tick in range(1000):
        paths.set_targets(targets(*range(tick * 99, tick * 99 + limits.PROBE_TARGETS)), tick / 10)
        sent += len(paths.due(tick / 10))

    assert 100 * PROBES_PER_S <= sent <= 104 * PROBES_PER_S


def test_a_landmark_is_probed_seldom_but_its_loss_is_confirmed_quickly() -> None:
    paths = aimed("a", every_s=128)

    times = [now for now in range(256) for _ in paths.due(now)]

    assert [later - times[0] for later in times[:4]] == [0, 2, 4, 6]
    assert len(times) <= 5
    assert paths.samples(times[3] + 1)[0].silent


def test_a_packet_is_genuine_only_unchanged_with_its_key_and_for_its_host() -> None:
    data = Packet(False, 7).signed(b"key", "a")

    assert peek(data) == Packet(False, 7)
    assert is_genuine(data, b"key", "a")
    assert not is_genuine(data, b"other", "a")
    assert not is_genuine(data, b"key", "b")
    for at in range(SIZE):
        assert not is_genuine(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], b"key", "a")
    assert peek(data[:-1]) is peek(data + b"\0") is None
