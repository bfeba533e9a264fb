"""The pacer, on a simulated link whose queue has no end."""

import heapq
import itertools

import pytest

from volery import limits
from volery.transport.pacing import FIRST_WINDOW_BYTES, Pacer


class Link:
    """Senders that always have more to send share one first-in, first-out bottleneck."""

    def __init__(self, bits_per_s, round_trip_s):
        self.bytes_per_s, self.round_trip_s = bits_per_s / 8, round_trip_s
        self.now = self._free_at = 0.0
        self.pacers, self._answers, self._order = [], [], itertools.count()

    def join(self, count=1):
        self.pacers += [Pacer() for _ in range(count)]
        return self

    def run(self, seconds):
        """Return each sender's share of the link's rate, and the longest round trip."""
        end, delivered, longest_s = self.now + seconds, dict.fromkeys(self.pacers, 0), 0
        while self.now < end:
            for pacer in self.pacers:
                while size := pacer.allowance(limits.CHUNK_BYTES, self.now):
                    pacer.in_flight += size
                    self._free_at = max(self._free_at, self.now) + size / self.bytes_per_s
                    piece = pacer, size, pacer.in_flight, self.now
                    due = self._free_at + self.round_trip_s, next(self._order)
                    heapq.heappush(self._answers, (due, piece))
            (self.now, _), (pacer, size, in_flight, sent_at) = heapq.heappop(self._answers)
            pacer.on_delivered(in_flight, self.now - sent_at, self.now)
            pacer.in_flight -= size
            delivered[pacer] += size
            longest_s = max(longest_s, self.now - sent_at)
        return [size / self.bytes_per_s / seconds for size in delivered.values()], longest_s


@pytest.mark.parametrize(
    ("bits_per_s", "round_trip_s", "senders"),
    [(256e3, 0.3, 1), (256e3, 0.3, 4), (2e6, 0.15, 1), (5e6, 0.05, 4), (5e6, 0.3, 32), (1e8, 0, 1)],
)
def test_senders_fill_a_link_and_keep_its_queue_short(bits_per_s, round_trip_s, senders):
    shares, longest_s = Link(bits_per_s, round_trip_s).join(senders).run(60)

    assert sum(shares) > 0.9
    assert longest_s < 1.5


def test_a_sender_that_comes_late_gets_its_share():
    link = Link(2e6, 0.15).join()
    link.run(30)

    link.join().run(60)

    assert min(link.run(30)[0]) > 0.35


def test_the_window_follows_a_link_that_changes():
    link = Link(2e6, 0.01).join()
    link.run(30)

    link.bytes_per_s, link.round_trip_s = 32_000, 0.3
    link.run(15)
    assert link.run(30)[1] < 1

    link.bytes_per_s = 1e6
    link.run(10)
    assert link.run(30)[0][0] > 0.9


def test_a_link_that_is_longer_than_the_goal_is_still_used():
    assert Link(256e3, 0.7).join().run(120)[0][0] > 0.3


def fast_pacer():
    pacer = Pacer()
    pacer.on_delivered(limits.MIB, 0.001, now=0)
    return pacer


def test_on_a_fast_link_a_chunk_is_one_piece():
    assert fast_pacer().allowance(limits.CHUNK_BYTES, now=1) == limits.CHUNK_BYTES


def test_a_large_window_is_forgotten_unless_it_is_used():
    idle, trickling = fast_pacer(), fast_pacer()
    for now in range(1, 10):
        trickling.on_delivered(100, 0.001, now)

    assert idle.window(now=9) == trickling.window(now=9) == FIRST_WINDOW_BYTES
