"""One simulated run: a cluster works through a period of faults, and must then finish its jobs."""

from tests.simulation.audit import Audit
from tests.simulation.detector import DetectorProcess
from tests.simulation.faults import Nemesis
from tests.simulation.jetstream import Stream
from tests.simulation.network import Network
from tests.simulation.node import Node
from tests.simulation.periods import Periods
from tests.simulation.promises import Promise, demand
from tests.simulation.scheduler import SchedulerProcess
from tests.simulation.users import Users
from tests.simulation.world import World

_ROLES = {"scheduler": SchedulerProcess, "detector": DetectorProcess}
_AUDIT_EVERY_S = 0.25
_STORM_S = 25
_PATIENCE_S = 600


def simulate(seed, trace=None):
    """Run one seed and return its totals. `trace` is called with a line for each step."""
    world = World(seed, trace)
    try:
        Cluster(world).run()
    except Exception as error:
        error.add_note(f"seed {seed}, at {world.now:.4f} s; replay it with")
        error.add_note(f"  python -m tests.simulation --first {seed} --seeds 1 --trace")
        raise
    world.totals["simulated seconds"] = round(world.now)
    return world.totals


class Cluster:
    def __init__(self, world):
        self.world = world
        # Some runs begin calm, so that attempts get old enough to have longer graces.
        self.storm_begins_at = world.random.uniform(70, 130) if world.chance(0.12) else 0
        self.storm_ends_at = self.storm_begins_at + _STORM_S
        self.control_plane_faults = Periods(world)
        """The periods in which the control plane had a fault."""
        self.udp_faults = Periods(world)
        self.max_outage_s = world.random.choice([0, 4, 8, 40, 40, 40, 120])
        self.scripts = {}
        self.network = Network(world)
        self.audit = Audit(self)
        self.log = Stream(self.audit.on_record)
        self.scheduler_register, self.detector_register = Stream(), Stream()
        self.services = {}
        for role in _ROLES:
            for number in range(world.random.choice([1, 2, 2, 2, 3])):
                self.start_service(f"{role}-{number}")
        self.nodes = {}
        for letter in "abcdef"[: world.random.choice([1, 2, 2, 3, 3, 3, 3, 4, 4, 6])]:
            self.nodes[f"node-{letter}"] = Node(self, f"node-{letter}")
        self.users = Users(self)
        self._nemesis = Nemesis(self)

    @property
    def is_storm_over(self):
        return self.world.now >= self.storm_ends_at

    def start_service(self, name):
        self.services[name] = _ROLES[name.partition("-")[0]](self, name)

    def run(self):
        while not self.is_storm_over or any(self._leftovers()):
            if self.world.now > self.storm_ends_at + _PATIENCE_S:
                demand(Promise.FINISHES, False, "; ".join(self._leftovers()))
            self.world.run_for(_AUDIT_EVERY_S)
            self.audit.check_silent_nodes()

    def _leftovers(self):
        if self._nemesis.under_way:
            yield "a fault is under way"
        yield from (f"the submitter of {key} waits" for key in self.users.waiting)
        yield from self.audit.leftovers()
