"""The CPU time that an agent, its keepers and their children take for each `/bin/true`.

python -m benchmarks.launch     (as root, for cgroups and accounts)
"""

import statistics
import tempfile
from pathlib import Path

from tests.support.cluster import Cluster

TASKS = 1000
ROUNDS = 5


def cpu_s(cluster: Cluster, node: str) -> float:
    agent = cluster[node].process
    return sum(sum(process.cpu_times()[:4]) for process in (agent, *agent.children()))


def sample_ms(cluster: Cluster, node: str) -> float:
    before_s = cpu_s(cluster, node)
    job = cluster.client.submit(["/bin/true"], array=f"1-{TASKS}", require={"mode": node})
    status = cluster.client.wait(job)
    assert status.state == "completed", status.reason
    return 1000 * (cpu_s(cluster, node) - before_s) / TASKS


def main() -> None:
    modes = {
        "plain": {"VOLERY_CGROUP": "off"},
        "cgroups": {},
        "accounts": {"VOLERY_RUN_AS": "submitter"},
        "landlock": {"VOLERY_CGROUP": "off", "VOLERY_HIDE": "/etc/volery"},
    }
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.start_control_plane()
        for name, env in modes.items():
            cluster.start_nodes(name, flags=("--label", f"mode={name}"), cpus=2, env=env)
        rounds = [[sample_ms(cluster, name) for name in modes] for _ in range(1 + ROUNDS)][1:]
        for name, samples in zip(modes, zip(*rounds, strict=True), strict=True):
            node, spread = cluster.node(name), f"{min(samples):.2f} to {max(samples):.2f}"
            median = statistics.median(samples)
            print(f"{node.limited_by}, {node.isolation}: {median:.2f} ms ({spread})")
            cluster[name].stop()
        cluster.services.clear()  # Their logs are of no interest here.


if __name__ == "__main__":
    main()
