"""Volery beside HyperQueue, Ray and bare spawning, in interleaved rounds.

pip install hyperqueue ray
tests/testbeds/sandbox.sh python -m benchmarks.peers [--rounds N] [CONTENDER...]
"""

import argparse
import multiprocessing
import socket
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.contenders import CONTENDERS

SIZES = (500, 5_000)
SAMPLES = 100
APART_S = 0.05
LATENCY = "submit to result, ms"


def seconds(run: Callable[[int], None], count: int) -> float:
    time.sleep(APART_S)
    began_at = time.perf_counter()
    run(count)
    return time.perf_counter() - began_at


def measure(name: str) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder, CONTENDERS[name](Path(folder)) as contender:
        figures = {}
        for what, run in vars(contender).items():
            if run:
                run(200)  # Until its workers are warm.
                figures |= {f"{n:,} {what}, a second": [n / seconds(run, n)] for n in SIZES}
        figures[LATENCY] = [1000 * seconds(contender.commands, 1) for _ in range(SAMPLES)]
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("The peers listen on every address: run this in tests/testbeds/sandbox.sh.")
    samples: defaultdict[str, defaultdict[str, list[float]]]
    samples = defaultdict(lambda: defaultdict(list))
    for name in options.contenders * options.rounds:
        # A process for each, so that nothing of one contender runs beside the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for what, values in process.submit(measure, name).result().items():
                samples[what][name] += values
    for what, by_name in samples.items():
        print(what)
        for name, values in by_name.items():
            median = statistics.median(values)
            ratio = statistics.median(by_name["volery"]) / median
            spread = f"{min(values):,.0f} to {max(values):,.0f}"
            if what == LATENCY:
                spread = f"99th percentile {statistics.quantiles(values, n=100)[98]:.1f}"
            print(f"  {name:<11} median {median:>8,.1f} ({spread}); Volery's is {ratio:.2f} times")


if __name__ == "__main__":
    main()
