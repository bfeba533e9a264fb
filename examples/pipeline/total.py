"""Adds up the counts that the tasks of its parent left."""

import os
from pathlib import Path

counts = Path(os.environ["VOLERY_PARENTS_DIR"]).rglob("count")
print(f"{sum(int(count.read_text()) for count in counts):,} primes")
