"""Observations for the monitor's cores, taken from the scheduler's real core."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.bench import Bench
from volery.messages.statistics import Statistics, StatisticsReply
from volery.wire import decode, encode
from volery_services.dashboard.monitor.observation import ROLES, Observation
from volery_services.scheduler.api.statistics import StatisticsCollector

LEADERS = dict.fromkeys(ROLES, "head/1")
HASH = "$2b$04$" + "a" * 53


class Counting(Bench):
    """A bench in which each new leader collects statistics, as the scheduler's shell does."""

    def elect(self, state, seen=None):
        super().elect(state, seen)
        self.collector = StatisticsCollector(self.scheduler)

    def statistics(self) -> Statistics:
        while not (counted := self.collector.take()).census:
            pass
        return decode(StatisticsReply, encode(counted)).census

    def observation(self, **known) -> Observation:
        return Observation(**{"stats": self.statistics(), "leaders": LEADERS} | known)

    def fail(self, *nodes):
        for node in nodes:
            self.silence(node, 6)


def samples(text: str) -> dict[str, float]:
    """Parse a scrape with Prometheus's own parser, into values under names like `nodes{busy}`."""
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = f"{{{','.join(sample.labels.values())}}}" if sample.labels else ""
            name = sample.name.removeprefix("volery_") + labels
            assert name not in found
            found[name] = sample.value
    return found
