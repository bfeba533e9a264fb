"""Records this release's public surface and a sample store, to test later releases against.

python -m tests.support.compatibility.record

Run it as the last step of a release. What an earlier release recorded is never changed.
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path

from scripts.reference.files import format_json
from tests.support.cluster import CONTROL_PLANE, Cluster
from tests.support.compatibility import sample
from tests.support.compatibility.surface import surface
from volery_services.bus.setup import initialise, revise

RELEASES = Path(__file__).parent / "releases"


def record(to: Path) -> None:
    to.mkdir(parents=True)
    (to / "surface.json").write_text(format_json(surface()) + "\n")
    with tempfile.TemporaryDirectory() as folder:
        initialise(home := Path(folder, "home"), revise(home), admin="alice")
        with Cluster(Path(folder)) as cluster:
            sample.fill(cluster)
            (to / "answers.json").write_text(json.dumps(sample.answers(cluster)) + "\n")
            cluster.cli("backup", "backup").check_returncode()
            for name in (*CONTROL_PLANE, "bus"):
                cluster[name].stop()
            sample.pack(cluster, to / "store.tar.xz")
            cluster.services.clear()  # Their logs are of no interest here.


if __name__ == "__main__":
    record(RELEASES / version("volery"))
