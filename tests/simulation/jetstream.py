"""Simulates JetStream: streams lose nothing, but a call may time out and still take effect."""

JETSTREAM = "jetstream"
TIMEOUT_S = 1.0


class Unavailable(Exception):
    pass


class Stream:
    def __init__(self, on_append=lambda message: None):
        self._first = 1
        self._messages = []
        self._on_append = on_append

    @property
    def _last(self):
        return self._first + len(self._messages) - 1

    def append(self, message, after):
        """Store the message and return its sequence, or None if `after` is not the last one."""
        if after != self._last:
            return None
        self._messages.append(message)
        self._on_append(message)
        return self._last

    def latest(self):
        return self._last, self._messages[-1] if self._messages else None

    def bounds(self):
        return range(self._first, self._last + 1)

    def get(self, sequence):
        return self._messages[sequence - self._first] if sequence in self.bounds() else None

    def purge_before(self, sequence):
        if sequence > self._first:
            del self._messages[: sequence - self._first]
            self._first = sequence


def call(process, network, operation, *args):
    """Run `operation` on the server, which happens even if the caller never gets the answer."""
    there, back = network.transit(process.name, JETSTREAM), network.transit(JETSTREAM, process.name)
    results = []
    if there:
        process.world.after(there[0], lambda: results.append(operation(*args)))
    if not (there and back) or there[0] + back[0] > TIMEOUT_S:
        yield TIMEOUT_S
        raise Unavailable
    yield (there[0] + back[0]) * process.clock.rate
    return results[0]
