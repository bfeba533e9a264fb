"""Drives the real election core, `Candidate`, on the simulated JetStream."""

import contextlib

from tests.simulation.jetstream import Unavailable, call
from tests.simulation.world import Clock, Process, Wakeup
from volery.runtime.election import POLL_S, RENEW_S, Candidate, LeaderRecord


class Contender(Process):
    """One instance of a service that elects a leader."""

    def __init__(self, cluster, name, register):
        super().__init__(cluster.world, name, Clock(cluster.world))
        self.network = cluster.network
        self.candidate = Candidate(self.world.token())
        self.won = Wakeup(self)
        self._register = register

    def leads(self):
        return self.candidate.leads(self.clock.now())

    def call(self, operation, *args):
        return call(self, self.network, operation, *args)

    def quit(self):
        """Exit as on SIGTERM, handing over the lead at once."""
        if self.candidate.holds:
            resignation = (LeaderRecord(holder=None), self.candidate.revision)
            next(self.call(self._register.append, *resignation))
        self.crash()

    def campaign(self):
        candidate, is_unsure = self.candidate, True
        claim = LeaderRecord(holder=candidate.name)
        while True:
            must_read, is_unsure = is_unsure or not candidate.holds, True
            with contextlib.suppress(Unavailable):
                if must_read:
                    revision, seen = yield from self.call(self._register.latest)
                    candidate.saw(revision, seen, self.clock.now())
                is_unsure = candidate.should_write(self.clock.now()) and not (
                    yield from self._write(claim)
                )
            yield RENEW_S if candidate.holds and not is_unsure else POLL_S

    def _write(self, claim):
        candidate, sent_at, term = self.candidate, self.clock.now(), self.candidate.term
        if revision := (yield from self.call(self._register.append, claim, candidate.revision)):
            candidate.wrote(revision, sent_at, self.clock.now())
            if candidate.term != term:
                self.world.note(self.name, "holds the lead in term", candidate.term)
                self.won.notify()
        return revision
