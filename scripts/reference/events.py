"""The subject of each kind of event, as the reference shows it."""

from volery.messages import events

EVENTS: dict[str, type[events.Event]] = {
    "volery.event.job.<id>.<state>": events.JobEvent,
    "volery.event.node.<name>.<state>": events.NodeEvent,
    "volery.event.refused.<user>": events.RefusalEvent,
    "volery.event.alert.<kind>.<state>": events.AlertEvent,
    "volery.event.topology.cluster": events.ClusterEvent,
    "volery.event.topology.reach": events.ReachEvent,
}
