import os
import signal

from hypothesis import HealthCheck, settings

from volery.runtime.processes import become_subreaper
from volery_services.agent.isolation import findings

settings.register_profile(
    "volery",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("volery")

# Whatever a test orphans stays our descendant, so that it can be found and ended.
become_subreaper()
for _name in [name for name in os.environ if name.startswith("VOLERY_")]:
    if _name != "VOLERY_NATS_SERVER":
        del os.environ[_name]
# A shell has what it starts in the background ignore Ctrl-C, and our children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Tests start thousands of processes, and each would compile its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_itemcollected(item):
    if item.nodeid.startswith("tests/deployment/"):
        item.add_marker("slow")


def pytest_sessionfinish():
    """Agents that were killed left their empty cgroups for a next one to remove."""
    findings.check_limits("auto")[0].sweep()
