"""A gang's ranks start once all are ready, and learn then where the others are."""

from volery.messages.protocol import HostPair, Peer, Rendezvous
from volery.topology.nearness import spanning_tree
from volery.topology.snapshot import Topology
from volery_services.scheduler.lifecycle import attempts
from volery_services.scheduler.state import facts
from volery_services.scheduler.state.jobs import Attempt, Blame, Fault
from volery_services.scheduler.state.ledger import Ledger


def muster_if_ready(ledger: Ledger, attempt: Attempt, topology: Topology) -> None:
    if attempt.muster or attempt.stopping or not all(r.ready or r.start for r in attempt.ranks):
        return
    if (
        attempt.has_started or attempt.ends
    ):  # On a muster that was lost with the log's tail. No other would do.
        if not all(rank.start for rank in attempt.ranks):
            attempts.stop(ledger, attempt, Blame(Fault.NOBODY, "the log was restored as it began"))
        return
    nodes = ledger.state.nodes
    ready = [(rank, rank.ready) for rank in attempt.ranks if rank.ready]
    hosts = list(dict.fromkeys(rank.host for rank in attempt.ranks))
    muster = Rendezvous(
        token=attempt.token,
        peers=[Peer(r.node, r.host, nodes[r.node].profile.address, own.port) for r, own in ready],
        master_port=ready[0][1].master_port,
        secret=ledger.new_token() + ledger.new_token(),
        links=[HostPair(*link) for link in spanning_tree(topology, hosts)],
    )
    ledger.record(facts.Mustered(job=attempt.job, task=attempt.task, muster=muster))
