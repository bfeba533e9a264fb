"""JetStream: streams that lose nothing, behind calls that may time out and still take effect."""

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
        """The message's sequence, or None if the stream does not end at `after`."""
        if after != self._last:
            return None
        self._messages.append(message)
        self._on_append(message)
        return self._last

    def latest(self):
        return self._last, self._messages[-1] if self._messages else None

    def following(self, sequence):
        """What is kept after `sequence`, and the sequence at which that starts."""
        start = max(sequence + 1, self._first)
        return start, self._messages[start - self._first :]

    def purge_before(self, sequence):
        if sequence > self._first:
            del self._messages[: sequence - self._first]
            self._first = sequence


def call(process, network, operation, *args):
    """Have the server run `operation`, which it does whether or not the caller lives to hear."""
    there, back = network.transit(process.name, JETSTREAM), network.transit(JETSTREAM, process.name)
    results = []
    if there:
        process.world.after(there[0], lambda: results.append(operation(*args)))
    if not (there and back) or there[0] + back[0] > TIMEOUT_S:
        yield TIMEOUT_S
        raise Unavailable
    yield (there[0] + back[0]) * process.clock.rate
    return results[0]
