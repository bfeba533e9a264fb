"""Starts a dashboard on a test's cluster."""

from tests.support.cluster import Cluster
from tests.support.waiting import eventually

_PORT_OFFSET = 7


def url_of(cluster: Cluster) -> str:
    return f"http://127.0.0.1:{cluster.port + _PORT_OFFSET}/"


def start_dashboard(cluster: Cluster, *flags: str) -> None:
    address = f"127.0.0.1:{cluster.port + _PORT_OFFSET}"
    service = cluster.start("dashboard", "serve", "dashboard", "--dashboard", address, *flags)
    service.wait_for_log("leading")


def link_for(cluster: Cluster) -> str:
    """Return the login link that `volery dashboard` prints for the first admin."""
    return eventually(lambda: cluster.cli("dashboard").stdout).decode().strip()
