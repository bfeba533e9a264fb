"""Collective operations among the ranks of a task: scatter, broadcast, gather and reduce.

Start with `operators`, the public API, then `mesh`, which connects the ranks and runs each call.
`transfers` and `reduction` move the data, and `watcher` detects failed ranks. See docs/group.md.
"""

from volery.group.codecs import Codec
from volery.group.operators import Group, join
from volery.group.spec import Chunker, Spec

__all__ = ["Chunker", "Codec", "Group", "Spec", "join"]
