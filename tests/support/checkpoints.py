"""A commit returns before its checkpoint counts, so tests that lose a node wait for that here."""

import tempfile
from pathlib import Path

from tests.support.files import refusal, tree


def latest_checkpoint(client, job):
    """Return the files of the latest checkpoint that counts, or nothing if there is none yet."""
    with tempfile.TemporaryDirectory() as folder:
        refusal(client.fetch, job, Path(folder), checkpoint=True)
        return tree(folder)
