"""Run the real cores through seeded faults, and check Volery's promises at every step."""

import argparse
import gc
import sys
import time
import traceback
from collections import Counter

from tests.simulation.cluster import simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    parser.add_argument("--trace", action="store_true", help="print every step")
    options = parser.parse_args()

    gc.set_threshold(100_000)  # A run makes many short-lived objects and few cycles.
    totals, failed = Counter(), []
    for seed in range(options.first, options.first + options.seeds):
        try:
            totals += simulate(seed, print if options.trace else None)
        except Exception as error:
            failed.append(seed)
            traceback.print_exception(error, limit=0 if isinstance(error, AssertionError) else None)
    for name, count in sorted(totals.items()):
        print(f"{count:>12,}  {name}")
    print(f"{options.seeds:,} seeds, {len(failed):,} failed, {time.process_time():.1f} s of CPU")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
