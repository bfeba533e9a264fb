"""Answers the verbs that list jobs, nodes and directory members, one page at a time."""

import heapq
import itertools
from collections.abc import Iterable

from volery import limits
from volery.messages import api
from volery.messages.directory import ListMembers, Member, MemberPage
from volery.wire import M, encode
from volery_services.scheduler.api import privacy
from volery_services.scheduler.core import Scheduler
from volery_services.scheduler.state import views
from volery_services.scheduler.state.directory import Caller
from volery_services.scheduler.state.jobs import Job
from volery_services.scheduler.state.nodes import Node


def jobs(scheduler: Scheduler, caller: Caller, request: api.ListJobs) -> api.JobPage:
    sought = (request.search or "").casefold()
    sought_id = sought.removeprefix("#")

    def is_sought(job: Job) -> bool:
        """Match the search text. Hidden names do not match, or guessing would reveal them."""
        is_named = sought in privacy.name(caller, job).casefold()
        return is_named or request.search == job.user or sought_id == str(job.id)

    matches = (
        privacy.job(caller, scheduler.summary(job))
        for job in reversed(scheduler.state.jobs.values())
        if (request.cursor is None or job.id < request.cursor)
        and request.user in (None, job.user)
        and (not sought or is_sought(job))
        and (not request.states or job.state in request.states)
    )
    found, has_more = _page(matches, request.limit)
    return api.JobPage(jobs=found, cursor=found[-1].id if has_more else None)


def nodes(scheduler: Scheduler, _caller: Caller, request: api.ListNodes) -> api.NodePage:
    state, sought = scheduler.state, (request.search or "").casefold()

    def is_sought(node: Node) -> bool:
        labels = (f"{key}={value}" for key, value in node.profile.labels.items())
        texts = (node.name, node.profile.host, node.profile.address, *labels)
        return any(sought in text.casefold() for text in texts)

    following = (
        name
        for name, node in state.nodes.items()
        if name > (request.cursor or "")
        and (not sought or is_sought(node))
        and (not request.states or views.node_state(state, node)[0] in request.states)
    )
    names = heapq.nsmallest(request.limit + 1, following)
    shown = (views.node_status(state, state.nodes[name]) for name in names)
    found, has_more = _page(shown, request.limit)
    return api.NodePage(nodes=found, cursor=found[-1].name if has_more else None)


def members(scheduler: Scheduler, _caller: Caller, request: ListMembers) -> MemberPage:
    directory = scheduler.state.head.directory

    def member(name: str) -> Member:
        return directory.user(name) if request.kind == "user" else directory.nodes[name].member

    known = set(directory.of_kind(request.kind))
    if request.kind == "user" and directory.first_admin:
        known.add(directory.first_admin)
    following = (name for name in known if name > (request.cursor or ""))
    names = heapq.nsmallest(limits.PAGE_ITEMS + 1, following)
    found, has_more = _page(map(member, names), limits.PAGE_ITEMS)
    cursor = found[-1].name if has_more else None
    return MemberPage(members=found, defaults=directory.defaults, cursor=cursor)


def _page(items: Iterable[M], most: int) -> tuple[list[M], bool]:
    """Return as many items as fit in one reply, and whether more remain."""
    page: list[M] = []
    room = limits.MESSAGE_BYTES // 2
    for item in itertools.islice(items, most + 1):
        if room < 0 or len(page) == most:
            return page, True
        room -= len(encode(item))
        page.append(item)
    return page, False
