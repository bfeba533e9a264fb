"""The guarantees that every simulated run is checked against."""

from enum import StrEnum


class Promise(StrEnum):
    ONE_HISTORY = "the log has one writer at a time"
    REPLAY = "the replayed log and a snapshot equal the leader's state"
    JOB_KEPT = "an acknowledged job is in the log, once"
    JOB_KNOWN = "a live job is never reported unknown"
    END_IS_FINAL = "a task whose end is logged never runs again"
    END_IS_TRUE = "a task is completed only if all its ranks did their work"
    NO_OVERLAP = "two attempts of a task never run at once"
    LAPSES_FIRST = "a rank is given up for silence only once it has stopped running"
    STARTS_ONCE = "an attempt starts once, and so does a task that allows no requeue"
    IN_ORDER = "a job starts only after the jobs that it waits for"
    WITHIN_CAPACITY = "no node runs more than it offers"
    WITHIN_LIMIT = "no task is placed beyond its user's limit"
    OWN_DEVICES = "a rank has the GPUs that it asked for, and shares none"
    TOGETHER = "no rank starts before all are ready, and all are told the same"
    RESTORES = "an attempt starts from the latest checkpoint that was whole"
    MOVES_IN_TIME = "a silent node's work is requeued in time"
    SURVIVES_BLIP = "no attempt is given up before its grace has passed"
    SURVIVES_OUTAGE = "an outage of the control plane alone requeues nothing"
    RUNS_ON = "an outage of the control plane alone pauses nothing, within its window"
    FAIR_CHARGE = "the cluster's faults are not charged to the job"
    HAS_REASON = "every wait and every end has a reason"
    FINISHES = "once the faults stop, all work finishes and nothing is left"


class Broken(AssertionError):
    def __init__(self, promise, evidence):
        super().__init__(f"broken: {promise}: {evidence}")
        self.promise = promise


def demand(promise, holds, evidence):
    if not holds:
        raise Broken(promise, evidence)
