"""Collective operations among the ranks of a task: scatter, broadcast, gather and reduce.

```python
with volery.group.join() as group:
    part = group.scatter(items)
    total = group.allreduce(sum(part))
```
"""

from volery.group.codecs import Codec
from volery.group.joining import join
from volery.group.operators import Group
from volery.group.spec import Chunker, Spec

__all__ = ["Chunker", "Codec", "Group", "Spec", "join"]
