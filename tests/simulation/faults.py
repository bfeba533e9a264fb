"""The simulated faults. Each is a routine that breaks something, waits, and repairs it."""

import contextlib
import itertools

from tests.simulation.jetstream import JETSTREAM
from tests.simulation.network import Trouble
from tests.simulation.world import Clock, Process, Wakeup
from volery.messages import api

_FAULT_POINT_WAIT_S = 4.0
_LONGEST_DELAY_S = 12


class Nemesis(Process):
    """Injects faults. Each run uses only some kinds, since all at once would mask each other."""

    def __init__(self, cluster):
        super().__init__(cluster.world, "nemesis", Clock(cluster.world))
        self.under_way = 0
        self._cluster = cluster
        self._network = cluster.network
        self._random = self.world.random
        self._victims = set()
        of_control_plane = [
            *(self.service_crash, self.service_stall, self.service_exit, self.service_cut_off),
            *(self.leader_handover, self.control_plane_outage),
            *(self.jetstream_outage, self.jetstream_flaky),
        ]
        of_nodes = [
            *(self.agent_crash, self.agent_stall, self.agent_exit, self.keeper_crash),
            *(self.node_crash, self.node_freeze, self.node_cut_off, self.node_drain),
        ]
        of_links = [self.bad_network, self.partition, self.head_out_of_reach, self.udp_blocked]
        of_anything = [*of_control_plane, *of_nodes, *of_links]
        of_committee = [
            *2 * [self.head_out_of_reach, self.head_on_the_small_side],
            self.udp_blocked,
            self.agent_crash,
        ]
        of_one_link = [self.one_node_loses_the_head, self.node_drain]
        kinds = self._random.choice(
            [of_control_plane, of_nodes, of_anything, of_anything, of_committee, of_one_link]
        )
        self.start(self._storm(self._random.sample(kinds, self._random.randint(2, len(kinds)))))

    def _storm(self, kinds):
        mean_gap_s = self.world.between(1, 8)
        yield self._cluster.storm_begins_at
        while True:
            yield self._random.expovariate(1 / mean_gap_s)
            if self._cluster.is_storm_over:
                return
            self.start(self._inject(self._random.choice(kinds)))

    def _inject(self, kind):
        self.under_way += 1
        yield from kind()
        self.under_way -= 1

    # The control plane.

    def service_crash(self):
        for service in self._exclusively(self._some_service()):
            yield from self._wait_for_fault_point(service)
            with self._control_plane_fault("service crash", service.name):
                service.crash()
                yield self._duration()
                self._cluster.start_service(service.name)

    def service_stall(self):
        for service in self._exclusively(self._some_service()):
            yield from self._wait_for_fault_point(service)
            with self._control_plane_fault("service stall", service.name):
                yield from self._stall([service])

    def service_exit(self, role=""):
        for service in self._exclusively(self._some_service(role)):
            with self._control_plane_fault("service exit", service.name):
                service.quit()
                yield self._duration()
                self._cluster.start_service(service.name)

    def leader_handover(self):
        """Stall a leader, and wake it as another resigns, often the one that replaced it."""
        role = self._random.choice(["scheduler", "scheduler", "detector"])
        for leader in self._exclusively(self._some_service(role)):
            yield from self._wait_for_fault_point(leader)
            with self._control_plane_fault("leader relay", leader.name):
                leader.stall()
                yield self._random.uniform(3, 6)
                self.after(self.world.between(0.001, 0.5), leader.wake)
                yield from self.service_exit(role)
                yield 0.5

    def service_cut_off(self):
        name = self._some_service().name
        cuts = self._some_directions(name)
        with self._control_plane_fault("service cut off", *cuts):
            with self._network.troubled(*cuts):
                yield self._duration()
            self._network.reconnects[name] += 1

    def control_plane_outage(self):
        services = [s for s in self._cluster.services.values() if s.name not in self._victims]
        self._victims |= (names := {service.name for service in services})
        with self._control_plane_fault("control plane outage"):
            if self.world.chance(0.5):
                yield from self._stall(services)
            else:
                for service in services:
                    service.crash()
                yield self._duration()
                for service in services:
                    self._cluster.start_service(service.name)
        self._victims -= names

    def jetstream_outage(self):
        cuts = self._some_directions(JETSTREAM)
        with self._control_plane_fault("JetStream outage", *cuts), self._network.troubled(*cuts):
            yield self._duration()

    def jetstream_flaky(self):
        slow = Trouble(receiver=JETSTREAM, delay=0.5, longest_delay_s=8)
        with self._control_plane_fault("JetStream flaky"):
            yield from self._trouble(slow, Trouble(sender=JETSTREAM, drop=0.2))

    # Nodes.

    def agent_crash(self):
        for node in self._exclusively(self._some_node()):
            yield from self._wait_for_fault_point(node.agent)
            with self._node_fault("agent crash", node), node.silence.during():
                node.agent.crash()
                yield self._duration()
                node.start_agent()

    def agent_stall(self):
        for node in self._exclusively(self._some_node()):
            yield from self._wait_for_fault_point(node.agent)
            with self._node_fault("agent stall", node), node.silence.during():
                yield from self._stall([node.agent])

    def agent_exit(self):
        for node in self._exclusively(self._some_node()):
            with self._node_fault("agent exit", node):
                yield from node.agent.leave(evict=self.world.chance(0.5))
                node.agent.crash()
                yield self._duration()
                node.start_agent()

    def keeper_crash(self):
        node = self._some_node()
        if keepers := [keeper for keeper in node.keepers.values() if keeper.is_alive]:
            with self._node_fault("keeper crash", node):
                self._random.choice(keepers).crash()
                yield 0

    def node_crash(self):
        for node in self._exclusively(self._some_node()):
            with self._node_fault("node crash", node), node.silence.during():
                node.power_off()
                yield self._duration()
                if self.world.chance(0.25):
                    node.replace_disk()
                node.boot()

    def node_freeze(self):
        for node in self._exclusively(self._some_node()):
            with self._node_fault("node freeze", node), node.silence.during():
                yield from self._stall(node.processes)

    def node_cut_off(self):
        node = self._some_node()
        cuts = self._some_directions(node.name)
        is_mute = any(cut.sender == node.name for cut in cuts)
        silence = node.silence.during() if is_mute else contextlib.nullcontext()
        with self._node_fault("node cut off", node, *cuts), silence, self._network.troubled(*cuts):
            yield self._duration()

    def node_drain(self):
        name, users = self._some_node().name, self._cluster.users
        self.world.count(self.name, "fault: drain", name)
        deadline = self._random.choice([None, 0, 3])
        yield from users.ask("drain", api.Drain(node=name, deadline=deadline))
        yield self._duration()
        yield from users.ask("resume", api.AboutNode(node=name))

    # The network.

    def bad_network(self):
        drop, repeat, delay = (self._random.choice([0, 0.05, 0.4]) for _ in range(3))
        trouble = Trouble(None, None, drop, repeat, delay, self.world.between(0.01, 12))
        with self._cluster_fault("bad network", trouble):
            yield from self._trouble(trouble)

    def partition(self):
        """Split all processes into two random sides, as when the bus's servers lose each other."""
        names = [*self._cluster.services, *self._cluster.nodes, JETSTREAM, "users"]
        side = self._random.sample(names, self._random.randint(1, len(names) // 2))
        cuts = [Trouble(a, b, drop=1) for a in side for b in names if b not in side]
        if self.world.chance(0.6):
            cuts += [Trouble(cut.receiver, cut.sender, drop=1) for cut in cuts]
        with self._cluster_fault("partition", side), self._network.troubled(*cuts):
            yield self._duration()

    def head_out_of_reach(self):
        """Part some nodes from the services, while all nodes still reach each other."""
        nodes, services = list(self._cluster.nodes.values()), self._cluster.services
        count = self._random.choice([1, self._random.randint(1, len(nodes))])
        side = self._random.sample(nodes, count)
        has_stragglers = False
        with contextlib.ExitStack() as stragglers, contextlib.ExitStack() as stack:
            for node in side:
                out = [Trouble(node.name, name, drop=1) for name in services]
                back = [Trouble(name, node.name, drop=1) for name in services]
                late = [
                    Trouble(node.name, name, delay=1, longest_delay_s=_LONGEST_DELAY_S)
                    for name in services
                ]
                troubles = self._random.choice([out + back] * 4 + [out, back, late + back])
                stack.enter_context(self._node_fault("head out of reach", node, *troubles))
                stack.enter_context(self._network.troubled(*troubles))
                if troubles[0] in out:
                    stack.enter_context(node.silence.during())
                elif troubles[0] in late:  # The head goes on hearing the node after it is cut off.
                    has_stragglers = True
                    stragglers.enter_context(self._cluster.control_plane_faults.during())
            yield self._duration()
            stack.close()
            yield _LONGEST_DELAY_S * has_stragglers

    def one_node_loses_the_head(self):
        """The first node reaches its committee, which must not let it run on."""
        for node in self._exclusively(next(iter(self._cluster.nodes.values()))):
            with self._without_the_head("one node loses the head", node):
                yield self._random.uniform(5, 15)

    def head_on_the_small_side(self):
        """Part most nodes from the services for long, and let them return one by one."""
        nodes = list(self._cluster.nodes.values())
        side = self._random.sample(nodes, len(nodes) // 2 + 1)
        stacks = [self._without_the_head("head on the small side", node) for node in side]
        yield self._random.uniform(5, 20)
        for stack in stacks:
            stack.close()
            yield self.world.between(0.1, 15)

    def udp_blocked(self):
        pairs = list(itertools.permutations(self._cluster.nodes, 2))
        blocked = self._random.sample(pairs, self._random.randint(0, len(pairs)))
        self.world.count(self.name, "fault: UDP blocked", *blocked)
        with self._cluster.udp_faults.during():
            yield from self._trouble(Trouble(), *(Trouble(a, b, drop=1) for a, b in blocked))

    # Their common parts.

    def _without_the_head(self, kind, node):
        """Part the node from all services, until the stack that is returned is closed."""
        services, stack = self._cluster.services, contextlib.ExitStack()
        pairs = [pair for name in services for pair in ((node.name, name), (name, node.name))]
        stack.enter_context(self._node_fault(kind, node))
        stack.enter_context(node.silence.during())
        stack.enter_context(self._network.troubled(*(Trouble(*pair, drop=1) for pair in pairs)))
        return stack

    def _some_node(self):
        return self._random.choice(list(self._cluster.nodes.values()))

    def _some_service(self, role=""):
        services = [s for name, s in self._cluster.services.items() if name.startswith(role)]
        weights = [4 if service.is_alive and service.leads() else 1 for service in services]
        return self._random.choices(services, weights)[0]

    def _some_directions(self, name):
        out, back = Trouble(sender=name, drop=1), Trouble(receiver=name, drop=1)
        return self._random.choice([[out, back], [out, back], [out], [back]])

    def _duration(self):
        """Return a fault's length. It is often near a lease, grace or election, to hit races."""
        if self.world.chance(0.5):
            return self._random.uniform(2, 7)
        return self.world.between(0.05, 25)

    def _exclusively(self, victim):
        """Yield the victim once, or not at all if another fault is already affecting it."""
        if victim.name not in self._victims:
            self._victims.add(victim.name)
            yield victim
            self._victims.remove(victim.name)

    def _wait_for_fault_point(self, process):
        """Maybe wait until the process reaches one of its fault points, so as to strike there."""
        if point := self._random.choice([None, *process.FAULT_POINTS]):
            process.trap = (point, reached := Wakeup(self))
            yield reached.within(_FAULT_POINT_WAIT_S)
            if not process.trap:
                self.world.count(process.name, f"struck {point}")
            process.trap = None

    def _stall(self, processes):
        for process in processes:
            process.stall()
        yield self._duration()
        for process in processes:
            process.wake()

    def _trouble(self, *troubles):
        with self._network.troubled(*troubles):
            yield self._duration()
        yield 2 * max(trouble.longest_delay_s for trouble in troubles)  # For the last stragglers.

    def _control_plane_fault(self, kind, *details):
        self.world.count(self.name, f"fault: {kind}", *details)
        return self._cluster.control_plane_faults.during()

    def _node_fault(self, kind, node, *details):
        self.world.count(self.name, f"fault: {kind}", node.name, *details)
        return node.faults.during()

    @contextlib.contextmanager
    def _cluster_fault(self, kind, *details):
        """Record a fault that may affect the control plane and any node."""
        with self._control_plane_fault(kind, *details), contextlib.ExitStack() as stack:
            for node in self._cluster.nodes.values():
                stack.enter_context(node.faults.during())
            yield
