"""Builds the statuses of nodes that users see. It only reads the state."""

from volery.messages.status import (
    NodeState,
    NodeStatus,
)
from volery.units import format_seconds
from volery_services.scheduler.state import resources, sharing
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.nodes import Liveness, Node


def node_status(state: State, node: Node) -> NodeStatus:
    load, profile = state.loads[node.name], node.profile
    current, reason = node_state(state, node)
    reserved = load.kind.reservation
    used = dict(load.offered)
    resources.add(used, load.free.items(), -1)
    return NodeStatus(
        name=node.name,
        host=profile.host,
        address=profile.address,
        state=current,
        reason=reason,
        cpus=profile.millicpus / 1000,
        cpus_used=used[resources.CPUS] / 1000,
        memory_bytes=profile.memory_bytes,
        memory_bytes_used=used[resources.MEMORY],
        gpus=profile.gpus,
        gpus_used=used.get(resources.GPUS, 0),
        disk_bytes=profile.disk_bytes,
        disk_bytes_used=used.get(resources.DISK, 0),
        bandwidth=profile.bandwidth,
        bandwidth_used=used.get(resources.BANDWIDTH, 0),
        resources=profile.resources,
        resources_used=resources.named(used),
        ranks=used[resources.RANKS],
        labels=profile.labels,
        data=list(profile.data),
        pool=profile.pool,
        team=reserved.team if reserved else None,
        lend=bool(reserved and reserved.lend),
        limited_by=profile.limited_by,
        isolation=profile.isolation,
        sharing=sharing.describe(state, node),
        features=list(profile.features),
        image_problem=profile.image_problem,
        committee=[
            it.node for held in state.head.committees.held_by(node)[:1] for it in held.members
        ],
    )


def node_state(state: State, node: Node) -> tuple[NodeState, str]:
    current, reason = service_state(state, node)
    if current is NodeState.AVAILABLE and node.profile.host in state.exclusive:
        return NodeState.BUSY, "an exclusive job has its host"
    if current is NodeState.AVAILABLE and node.name not in state.open:
        return NodeState.BUSY, "all its CPUs are in use"
    return current, reason


def service_state(state: State, node: Node) -> tuple[NodeState, str]:
    """Return the node's state and reason as events report them, with `busy` as `available`."""
    if state.head.directory.has_revoked("node", node.name):
        is_failed = node.liveness is Liveness.FAILED
        return NodeState.FAILED if is_failed else NodeState.UNREACHABLE, "it has been revoked"
    if node.liveness is Liveness.FAILED:
        silent = f"silent for over {format_seconds(node.timing.failed_after_s)}"
        cause = "its agent was stopped" if node.condition.leaving else silent
        return NodeState.FAILED, cause + outage_doubt(state, node.name)
    if node.condition.leaving:
        is_draining = node.liveness is Liveness.HEARD and state.loads[node.name].ranks
        return NodeState.DRAINING if is_draining else NodeState.UNREACHABLE, "its agent is stopping"
    if node.liveness is Liveness.LATE:
        return NodeState.UNREACHABLE, "its heartbeats are late"
    if reason := node.hold.reason if node.hold else node.condition.problem:
        is_empty = not state.loads[node.name].ranks
        return NodeState.MAINTENANCE if is_empty else NodeState.DRAINING, reason
    if (kept := state.reserved.get(node.name)) and kept.team not in state.head.directory.teams:
        return NodeState.AVAILABLE, f"reserved for team {kept.team}, which does not exist"
    return NodeState.AVAILABLE, "overloaded" if node.condition.overloaded else "ready"


def outage_doubt(state: State, name: str) -> str:
    """Say why a failed node's work does not move, if the committee is the cause, as a suffix."""
    if (node := state.nodes[name]).liveness is not Liveness.FAILED:
        return ""
    committees = state.head.committees
    if not (state.may_have_work(node) and committees.may_confirm(node, state.nodes)):
        return ""
    window = format_seconds(max(committee.window_s for committee in committees.held_by(node)))
    return (
        "; most of the committee is silent, so its work may run on without the head"
        f" for up to {window}; if the node is off, `volery remove --force {name}`"
        " moves its work now"
    )
