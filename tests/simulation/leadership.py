"""Drives the real election core, `Candidate`, on the simulated JetStream."""

from tests.simulation.jetstream import Unavailable, call
from tests.simulation.world import Clock, Process, Wakeup
from volery.runtime.election import Candidate, LeaderRecord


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
        candidate = self.candidate
        while True:
            try:
                if candidate.should_read:
                    revision, seen = yield from self.call(self._register.latest)
                    candidate.saw(revision, seen, self.clock.now())
                if candidate.should_write(self.clock.now()):
                    yield from self._write(LeaderRecord(holder=candidate.name))
            except Unavailable:
                candidate.failed()
            yield candidate.pause_s

    def _write(self, record):
        candidate, sent_at, term = self.candidate, self.clock.now(), self.candidate.term
        if revision := (yield from self.call(self._register.append, record, candidate.revision)):
            candidate.wrote(revision, sent_at, self.clock.now())
        else:
            candidate.failed()
        if candidate.term != term:
            self.world.note(self.name, "holds the lead in term", candidate.term)
            self.won.notify()
