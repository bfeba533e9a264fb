"""A gang's start barrier: its ranks start once all are ready, and learn where the others are."""

from volery.messages.protocol import HostPair, Peer, Rendezvous
from volery.topology.nearness import spanning_tree
from volery.topology.snapshot import Topology
from volery_services.scheduler.lifecycle import attempts
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.jobs import Attempt, FailureCause, Fault
from volery_services.scheduler.state.ledger import Ledger


def record_if_ready(ledger: Ledger, attempt: Attempt, topology: Topology) -> None:
    """Record the attempt's rendezvous once every rank has reported that it is ready."""
    if attempt.rendezvous or attempt.stopping or not all(r.ready or r.start for r in attempt.ranks):
        return
    if attempt.has_started or attempt.ends:  # The log has lost the rendezvous that they used.
        if not all(rank.start for rank in attempt.ranks):
            attempts.stop(
                ledger, attempt, FailureCause(Fault.NOBODY, "the log was restored as it began")
            )
        return
    nodes = ledger.state.nodes
    ready = [(rank, rank.ready) for rank in attempt.ranks if rank.ready]
    hosts = list(dict.fromkeys(rank.host for rank in attempt.ranks))
    rendezvous = Rendezvous(
        token=attempt.token,
        peers=[Peer(r.node, r.host, nodes[r.node].profile.address, own.port) for r, own in ready],
        master_port=ready[0][1].master_port,
        secret=ledger.new_token() + ledger.new_token(),
        links=[HostPair(*link) for link in spanning_tree(topology, hosts)],
    )
    ledger.record(facts.RendezvousSet(job=attempt.job, task=attempt.task, rendezvous=rendezvous))
