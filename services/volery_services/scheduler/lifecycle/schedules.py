"""Adds and changes schedules, and submits their jobs.

A tick's job and the time of the next tick are logged in one batch, so a tick makes exactly one job
whichever scheduler leads.
"""

import heapq
import shlex
from dataclasses import replace

from volery import limits
from volery.errors import VoleryError
from volery.messages.schedules import TAG, TICK_VARIABLE, AddSchedule, ScheduleStatus
from volery.messages.stored_job import StoredJob
from volery.times import format_utc
from volery_services.scheduler.lifecycle import admission, cron
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.belongings import Schedule
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.ledger import Ledger

_HEARTBEATS_TO_REPORT = 10
_TICKS_AT_ONCE = 10
"""One user's ticks in one batch. The rest stay due, so that others need not wait for them."""
_COMMAND_CHARACTERS = 200


def add(ledger: Ledger, user: str, request: AddSchedule) -> None:
    name, own = request.schedule, ledger.state.head.schedules.get(user, {})
    next_at = cron.next_tick(request.cron, request.timezone, ledger.now)
    new = Schedule(
        request.cron, request.timezone, request.overlap, StoredJob.of(request.job), next_at
    )
    if known := own.get(name):
        if not request.replace and _are_alike(known, new):
            return
        if not request.replace:
            raise VoleryError("conflict", f"{user} has a different schedule named {name} already")
        next_at_or_paused = None if known.next_at is None else next_at
        new = replace(new, next_at=next_at_or_paused, last_job=known.last_job)
    elif len(own) >= limits.SCHEDULES_PER_USER:
        raise VoleryError("too_large", f"a user may have {limits.SCHEDULES_PER_USER} schedules")
    admission.AdmissionCheck(ledger.state, user).add(request.job)
    ledger.record(facts.ScheduleSet(user=user, name=name, schedule=new))


def set_paused(ledger: Ledger, user: str, name: str, is_paused: bool) -> None:
    """Pause or resume the schedule. The ticks that fall in a pause are not made up for."""
    schedule = find(ledger.state, user, name)
    if is_paused != (schedule.next_at is None):
        next_at = (
            None if is_paused else cron.next_tick(schedule.cron, schedule.timezone, ledger.now)
        )
        _advance(ledger, user, name, replace(schedule, next_at=next_at))


def remove(ledger: Ledger, user: str, name: str) -> None:
    find(ledger.state, user, name)
    ledger.record(facts.ScheduleSet(user=user, name=name, schedule=None))


def find(state: State, user: str, name: str) -> Schedule:
    if schedule := state.head.schedules.get(user, {}).get(name):
        return schedule
    raise VoleryError("not_found", f"{user} has no schedule named {name}")


def status(state: State, user: str, name: str) -> ScheduleStatus:
    schedule = find(state, user, name)
    shown = ("cron", "timezone", "overlap", "next_at", "last_job", "last_tick")
    spec, fields = schedule.spec, {it: getattr(schedule, it) for it in shown}
    words = [spec.script_path or "script"] * bool(spec.script) + list(spec.command)
    command = shlex.join(words)[:_COMMAND_CHARACTERS]
    return ScheduleStatus(name=name, user=user, command=command, **fields)


def tick(ledger: Ledger, elected_at: float) -> None:
    """Make a job for each schedule that is due. Ticks that were missed make one job together."""
    state, now = ledger.state, ledger.now
    # A job that ended while no scheduler ran seems to run until its node has reported.
    may_be_stale = now < elected_at + _HEARTBEATS_TO_REPORT * ledger.rules.timing.heartbeat_s
    for user, own in state.head.schedules.items():
        due = (
            (it.next_at, name)
            for name, it in own.items()
            if it.next_at and it.next_at <= now and not (may_be_stale and _overlaps(state, it))
        )
        for due_at, name in heapq.nsmallest(_TICKS_AT_ONCE, due):
            _advance(ledger, user, name, _ticked(ledger, user, name, due_at))


def _ticked(ledger: Ledger, user: str, name: str, due_at: float) -> Schedule:
    """Submit the tick's job or log its refusal, and return what the schedule is afterwards."""
    schedule = replace(find(ledger.state, user, name), next_at=None)
    when, spec = (schedule.cron, schedule.timezone), schedule.spec
    tags, job_name = spec.tags | {TAG: name}, spec.name or name
    try:
        due_at = cron.latest_tick(*when, due_at, ledger.now)
        schedule = replace(schedule, next_at=cron.next_tick(*when, ledger.now))
        if _overlaps(ledger.state, schedule):
            raise VoleryError("conflict", f"job {schedule.last_job} has not ended")
        env = spec.env | {TICK_VARIABLE: format_utc(due_at)}
        job = spec.model_copy(update={"name": job_name, "tags": tags, "env": env})
        job_id = admission.submit(ledger, user, job)
    except VoleryError as error:
        reason = f"the tick of {format_utc(due_at)} made no job: {error}"
        ledger.record(
            facts.JobRefused(
                user=user, name=job_name, key=None, tags=tags, error=error.code, reason=reason
            )
        )
        return replace(schedule, last_tick=reason)
    made = f"the tick of {format_utc(due_at)} made job {job_id}"
    return replace(schedule, last_job=job_id, last_tick=made)


def _overlaps(state: State, schedule: Schedule) -> bool:
    last = state.jobs.get(schedule.last_job or 0)
    return schedule.overlap == "skip" and last is not None and last.ended_at is None


def _advance(ledger: Ledger, user: str, name: str, to: Schedule) -> None:
    ledger.record(
        facts.ScheduleAdvanced(
            user=user, name=name, next_at=to.next_at, last_job=to.last_job, last_tick=to.last_tick
        )
    )


def _are_alike(known: Schedule, new: Schedule) -> bool:
    same_times = all(
        getattr(known, it) == getattr(new, it) for it in ("cron", "timezone", "overlap")
    )
    return same_times and not admission.differences(known.spec, new.spec)
