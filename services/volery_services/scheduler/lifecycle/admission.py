"""Checks and records new jobs, alone or as a graph. A resend returns the job that it created."""

import os
import re
from collections.abc import Iterable, Iterator

from volery import limits, submitter
from volery.errors import VoleryError
from volery.messages.directory import Limits
from volery.messages.graph import Graph
from volery.messages.stored_job import JobFields, StoredJob
from volery.units import Size
from volery_services.scheduler.lifecycle import dependencies, quotas, secrets
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import size_of
from volery_services.scheduler.state.ledger import Ledger

_NOT_COMPARED = {*submitter.FIELDS, "file_attributes", "stdin", "whole_output"}
"""Fields that differ when the same job is sent from another machine or copy of its folder."""
_LOGIN_VARIABLES = re.compile(
    r"_|PWD|OLDPWD|SHLVL|HOME|PATH|USER|LOGNAME|SHELL|MAIL|HOSTNAME|DISPLAY|STY|LINES|COLUMNS"
    r"|WINDOWID|COLORTERM|LS_COLORS|(SSH_|XDG_|DBUS_|TERM|TMUX|VSCODE_|GNOME_|WAYLAND_)\w*"
)
"""Variables that `--inherit-env` copies, and that differ between two login sessions."""
_FIELDS_SHOWN = 5


def submit(ledger: Ledger, user: str, spec: JobFields) -> int:
    if known := _earlier_job(ledger.state, user, spec):
        return known
    AdmissionCheck(ledger.state, user).add(spec)
    return _record_job(ledger, user, spec)


def submit_graph(ledger: Ledger, user: str, graph: Graph) -> list[int]:
    """Submit all jobs of the graph, or none. Return their ids in the order of the request."""
    check, ids = AdmissionCheck(ledger.state, user), [0] * len(graph.jobs)
    named: dict[str, int] = {}
    for place in graph.order():
        spec = graph.spec_at(place, named)
        try:
            job_id = _earlier_job(ledger.state, user, spec) or check.add(spec)
        except VoleryError as error:
            raise VoleryError(error.code, f"{graph.label_at(place)}: {error}") from None
        ids[place] = named[spec.name or ""] = job_id
    for checked in check.pending.values():
        _record_job(ledger, user, checked)
    return ids


class AdmissionCheck:
    """Checks the new jobs of one request against the limits, both singly and in total."""

    def __init__(self, state: State, user: str) -> None:
        self.pending: dict[int, JobFields] = {}
        self._user = user
        self._state = state
        self._bytes = 0
        self._followed = 0
        self._input_bytes = 0

    def add(self, spec: JobFields) -> int:
        """Check one more job, and return the id that it will get. Nothing is recorded."""
        state = self._state
        self._check_sizes(spec)
        check_limits(state, self._user, spec, new_jobs=len(self.pending) + 1)
        if spec.parents:
            dependencies.check(state, spec, self.pending)
        for name in spec.secret_names:
            secrets.find(state, self._user, name)
        if spec.inputs:
            self._check_inputs(spec)
        if isinstance(spec.near, int):
            state.job(spec.near)
        elif spec.near and not state.host_named(spec.near):
            raise VoleryError("not_found", f"near: there is no host, node or address {spec.near!r}")
        self.pending[job_id := state.head.last_job + len(self.pending) + 1] = spec
        return job_id

    def _check_inputs(self, spec: JobFields) -> None:
        """Refuse inputs with which the user would hold more bytes of them than remain free."""
        self._input_bytes += spec.input_bytes
        unfinished = self._state.inputs.unfinished
        free = limits.UNFINISHED_INPUTS_BYTES - unfinished.total() - self._input_bytes
        if (own := unfinished[self._user]) + self._input_bytes > free:
            cause = f"the unfinished jobs of {self._user} hold {Size(own)} of them, a full share"
            raise VoleryError("too_large", f"inputs: {cause}; upload large files in their place")

    def _check_sizes(self, spec: JobFields) -> None:
        unfinished = len(self._state.jobs) - len(self._state.ended) + len(self.pending)
        if unfinished >= limits.UNFINISHED_JOBS:
            raise VoleryError("too_large", f"the queue is full: {limits.UNFINISHED_JOBS:,} jobs")
        # The spec may be larger than the request was: a graph adds its PATH, and ranges expand.
        limits.check_request_size(size := len(spec.model_dump_json(exclude_defaults=True).encode()))
        self._bytes += size
        self._followed += size_of(spec) * len(set(spec.after_each)) if spec.after_each else 0
        if self._bytes > limits.GRAPH_BYTES:
            limit = Size(limits.GRAPH_BYTES)
            raise VoleryError("too_large", f"with their folder and PATH, the jobs are over {limit}")
        if self._followed > limits.FOLLOWED_TASKS:
            limit_words = (
                f"one request may have {limits.FOLLOWED_TASKS:,} tasks, counted once per parent"
            )
            raise VoleryError("too_large", f"after_each: {limit_words}")


def check_limits(state: State, user: str, spec: JobFields, new_jobs: int) -> None:
    """Raise `denied` if the job, one of `new_jobs` new ones, exceeds a team's or user's limit."""
    check_priority(state, user, spec.priority)
    for who, allowed, members in _limits_on(state, user):
        if (most := allowed.queued_jobs) is None or not new_jobs:
            continue
        if (queued := sum(state.unfinished[member] for member in members)) + new_jobs > most:
            cause = f"{who} may have {most:,} job(s) queued or running, and has {queued:,}"
            raise VoleryError("denied", cause + f"; this adds {new_jobs:,}" * (new_jobs > 1))
    check_resources(state, user, spec)


def check_priority(state: State, user: str, priority: int) -> None:
    for who, allowed, _ in _limits_on(state, user):
        if allowed.priority is not None and priority > allowed.priority:
            raise VoleryError("denied", f"priority: {who} may use {allowed.priority} at most")


def check_resources(state: State, user: str, spec: JobFields) -> None:
    for who, allowed, _ in _limits_on(state, user):
        quotas.check(who, allowed, spec)


def _limits_on(state: State, user: str) -> Iterator[tuple[str, Limits, Iterable[str]]]:
    """Yield the limits of the user's team and then the user's, each with whose jobs they count."""
    if team := state.head.directory.team_of(user):
        yield f"team {team.name}", team.limits, state.members[team.name]
    yield user, state.head.directory.limits_of(user), (user,)


def _record_job(ledger: Ledger, user: str, spec: JobFields) -> int:
    job_id = ledger.state.head.last_job + 1
    stored = StoredJob.of(spec)
    ledger.record(facts.JobSubmitted(job=job_id, token=ledger.new_token(), user=user, spec=stored))
    dependencies.catch_up(ledger, ledger.state.jobs[job_id])
    return job_id


def _earlier_job(state: State, user: str, spec: JobFields) -> int | None:
    """Return the user's job with the same key, if any. Raise `conflict` if its spec differs."""
    if not spec.key or (job_id := state.keys.get((user, spec.key))) is None:
        return None
    submitted = (earlier := state.jobs[job_id]).spec
    if earlier.updates and earlier.updates.submitted:
        submitted = earlier.updates.submitted.model_copy(update={"inputs": submitted.inputs})
    different = differences(submitted, spec)
    if earlier.lost_inputs:
        different = [name for name in different if name != "inputs"]
        different += ["inputs"] * (earlier.lost_inputs != spec.inputs_digest)
    if different:
        cause = f"job {job_id} has this key, and differs in {', '.join(different[:_FIELDS_SHOWN])}"
        raise VoleryError("conflict", f"key: {cause}; give the new job another key")
    return job_id


def differences(earlier: JobFields, later: JobFields) -> list[str]:
    """Name the fields that differ. Ignore machine-specific ones, unless `later` has `copy_of`."""
    is_copy = later.copy_of is not None
    paths = (earlier.script_path or "/", later.script_path or "/")
    ignored = set() if is_copy else set(_NOT_COMPARED)
    if any(map(os.path.isabs, paths)) and not is_copy:
        ignored.add("script_path")
    names = set(JobFields.model_fields) - ignored - {"env", "copy_of"}
    before, after = earlier.model_dump(include=names), later.model_dump(include=names)
    variables = sorted({name for name, _ in earlier.env.items() ^ later.env.items()})
    if "PWD" in earlier.env and "PWD" in later.env and not is_copy:  # Both used --inherit-env.
        variables = [name for name in variables if not _LOGIN_VARIABLES.fullmatch(name)]
    for dump in (before, after):  # Its order numbers the tasks.
        dump["grid"] = list(dump["grid"].items())
    fields = [name for name in before if before[name] != after[name]]
    return fields + [f"the variable {name:.64}" for name in variables]
