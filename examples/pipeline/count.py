"""Counts the primes in a range, such as "0 1000", and leaves the count as its result."""

import math
import os
import sys
from pathlib import Path

start, stop = map(int, sys.argv[1].split())
is_prime = bytearray([0, 0, *[1] * (stop - 2)])
for factor in range(2, math.isqrt(stop) + 1):
    is_prime[factor * factor :: factor] = bytes(len(range(factor * factor, stop, factor)))
Path(os.environ["VOLERY_RESULTS_DIR"], "count").write_text(str(sum(is_prime[start:])))
