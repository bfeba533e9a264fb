"""What a backup or a restore tells its user."""

from collections import Counter
from dataclasses import dataclass, field

from volery.messages.files import BlobKind
from volery.units import Size
from volery_services.backup.inventory import Gap


@dataclass
class Report:
    jobs: int = 0
    nodes: int = 0
    blobs: Counter[BlobKind] = field(default_factory=Counter)
    output_bytes: int = 0
    """As the stream holds it, which is about a third more than the tasks printed."""
    gaps: list[Gap] = field(default_factory=list)

    @property
    def data(self) -> str:
        """Name what there is beside the jobs."""
        blobs = self.blobs
        return (
            f"{blobs[BlobKind.RESULTS]:,} result(s), {blobs[BlobKind.CHECKPOINT]:,} checkpoint(s), "
            f"{blobs[BlobKind.SENT]:,} upload(s) and {Size(self.output_bytes)} of stored output"
        )
