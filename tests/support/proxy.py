"""A TCP proxy on loopback whose link can be cut, or made slow."""

import contextlib
import queue
import socket
import threading
import time

_SEGMENT_BYTES = 2896
_FAST_SEGMENT_BYTES = 1 << 16
_SEGMENTS_PER_CONNECTION = 1024


class Bottleneck:
    """A slow link. All connections of the proxies that are given it wait in the same queues.

    Each direction is first in, first out, and queues up to `queue_s` of traffic, as a modem does.
    A sender that finds the queue full waits, which is what TCP makes of a dropped packet.
    """

    def __init__(self, bits_per_s, round_trip_s=0.0, queue_s=1.0):
        self.round_trip_s = round_trip_s
        self.up, self.down = (_Line(bits_per_s / 8, round_trip_s / 2, queue_s) for _ in range(2))

    @property
    def carried_bytes(self):
        return self.up.carried_bytes + self.down.carried_bytes

    @property
    def longest_wait_s(self):
        """The longest time that any byte has waited for the bytes ahead of it."""
        return max(self.up.longest_wait_s, self.down.longest_wait_s)


class _Line:
    """One direction of a bottleneck."""

    def __init__(self, bytes_per_s, delay_s, queue_s):
        self.carried_bytes = 0
        self.longest_wait_s = 0.0
        self._bytes_per_s, self._delay_s, self._queue_s = bytes_per_s, delay_s, queue_s
        self._free_at = 0.0
        self._lock = threading.Lock()

    def send(self, size):
        """Wait for room in the queue, and return the time at which the bytes arrive."""
        with self._lock:
            wait_s = max(self._free_at - (now := time.monotonic()), 0)
            self._free_at = now + wait_s + size / self._bytes_per_s
            self.carried_bytes += size
            self.longest_wait_s = max(self.longest_wait_s, wait_s)
            arrives_at = self._free_at + self._delay_s
        _sleep_until(now + wait_s - self._queue_s)
        return arrives_at


class Proxy:
    """While cut it swallows everything and closes nothing, as a pulled cable would."""

    def __init__(self, port, bottleneck=None):
        self.bottleneck = bottleneck
        """The slow link to go through, or None. It may be changed while connections are open."""
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._is_cut = False
        self.connections = 0
        self.url = f"nats://127.0.0.1:{self._listener.getsockname()[1]}"
        _in_thread(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.heal()

    def cut(self):
        self._is_cut = True

    def heal(self):
        """The old connections have lost bytes, so they are reset."""
        old, self._sockets = self._sockets, []
        for end in old:
            _close(end)
        self._is_cut = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self._sockets.append(near)
                self.connections += 1
                if not self._is_cut:
                    _in_thread(self._link, near)

    def _link(self, near):
        if slow := self.bottleneck:  # TCP's handshake crosses the link three times.
            for line in (slow.up, slow.down, slow.up):
                _sleep_until(line.send(0))
        try:
            far = socket.create_connection(self._target)
        except OSError:
            return _close(near)
        self._sockets.append(far)
        for source, sink, direction in ((near, far, "up"), (far, near, "down")):
            with contextlib.suppress(OSError):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            segments = queue.Queue(_SEGMENTS_PER_CONNECTION)
            _in_thread(self._receive, source, direction, segments)
            _in_thread(self._deliver, segments, source, sink)
        return None

    def _receive(self, source, direction, segments):
        with contextlib.suppress(OSError):
            while data := source.recv(_SEGMENT_BYTES if self.bottleneck else _FAST_SEGMENT_BYTES):
                if not self._is_cut:
                    line = self.bottleneck and getattr(self.bottleneck, direction)
                    segments.put((line.send(len(data)) if line else 0, data))
        segments.put(None)

    def _deliver(self, segments, source, sink):
        for arrives_at, data in iter(segments.get, None):
            _sleep_until(arrives_at)
            try:
                if not self._is_cut:
                    sink.sendall(data)
            except OSError:  # The receiver has gone, so the sender gets a reset.
                _close(source)
        if not self._is_cut:
            _close(sink)


def _in_thread(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _sleep_until(moment):
    if (left_s := moment - time.monotonic()) > 0:
        time.sleep(left_s)


def _close(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
