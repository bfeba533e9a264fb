"""An agent's core with one job, and the messages that a scheduler would send it."""

from volery import JobSpec
from volery.messages.profile import Profile
from volery.messages.protocol import (
    Assignment,
    Cause,
    JobDescriptor,
    RankEnd,
    RankReady,
    Wanted,
    Welcome,
)
from volery.messages.stored_job import StoredJob
from volery.messages.timing import Timing
from volery_services.agent.core.agent import Agent

READY = RankReady(port=2000, master_port=2001)
RUN = "1" * 16
EXITED = RankEnd(cause=Cause.EXIT, exit_code=0)


def rank(token, **fields):
    grace = Timing().grace()
    return Assignment(job_token="j", task=0, attempt=1, token=token, rank=0, grace=grace, **fields)


class Node:
    def __init__(self, devices=(), confirmer=None, **spec):
        profile = Profile(host="h", address="127.0.0.1", millicpus=1000, memory_bytes=1)
        self.core = Agent("0" * 16, RUN, profile, devices, confirmer=confirmer)
        self.job = JobDescriptor(
            id=1, user="ann", token="j", spec=StoredJob.of(JobSpec(command=["true"], **spec))
        )

    def welcome(self, now, *ranks, epoch=1, sent_at=None, run=RUN):
        wanted = Wanted(epoch=epoch, version=10 * epoch, base=None, assignments=list(ranks))
        sent_at = now if sent_at is None else sent_at
        return self.get(now, Welcome(run=run, sent_at=sent_at, timing=Timing(), wanted=wanted))

    def want(self, now, version, base, *ranks, **fields):
        return self.get(
            now, Wanted(epoch=1, version=version, base=base, assignments=ranks, **fields)
        )

    def get(self, now, message):
        self.core.receive(self.job, now)
        self.core.receive(message, now)
        return self.core.flush(now)


def only(kind, effects):
    return [effect for effect in effects if isinstance(effect, kind)]
