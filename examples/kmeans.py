"""k-means over several ranks, which survives the loss of a node.

    volery run --nodes 3 --checkpoint-by first -- python examples/kmeans.py

Rank 0 makes the points and scatters them. In each round every rank sums its own points by their
nearest centre, and an allreduce gives all of them the new centres. Rank 0 checkpoints those, so a
new attempt carries on from there. Plain `python examples/kmeans.py` runs it as a single rank.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import numpy as np

import volery.group
import volery.task

FOLDER = os.environ.get("VOLERY_CHECKPOINT_DIR")


def make_points(count: int) -> np.ndarray:
    """Pixels, as if a picture's palette were to be found.

    Sums of whole numbers are exact, so the result does not depend on where the ranks are placed.
    """
    random = np.random.default_rng(0)
    colours = random.uniform(40, 215, size=(20, 3))
    return random.normal(random.choice(colours, count), 25).clip(0, 255).astype(np.uint8)


def totals(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """For each centre, the sum of the points that are nearest to it, and last their number."""
    nearest = np.argmin([((points - centre) ** 2).sum(axis=1) for centre in centres], axis=0)
    columns = [*points.T, np.ones(len(points))]
    return np.transpose([np.bincount(nearest, column, len(centres)) for column in columns])


def save(rounds_done: int, centres: np.ndarray) -> None:
    if FOLDER:
        np.savez(Path(FOLDER, "state.npz"), rounds_done=rounds_done, centres=centres)
        volery.task.checkpoint()


def restore() -> tuple[int, np.ndarray] | None:
    if not (FOLDER and Path(FOLDER, "state.npz").exists()):
        return None
    with np.load(Path(FOLDER, "state.npz")) as state:
        return int(state["rounds_done"]), state["centres"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Find k centres among generated points.")
    parser.add_argument("--points", type=int, default=300_000)
    parser.add_argument("--centres", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()

    with volery.group.join() as group:
        points = state = None
        if group.rank == 0:
            points = make_points(options.points)
            state = restore() or (0, points[: options.centres].astype(float))
        mine = group.scatter(points)
        rounds_done, centres = group.broadcast(state)

        for number in range(rounds_done + 1, options.rounds + 1):
            sums = group.allreduce(totals(mine, centres))
            counts = sums[:, -1:]
            centres = np.where(counts > 0, sums[:, :-1] / counts.clip(min=1), centres)
            if group.rank == 0:
                save(number, centres)
                print(f"round {number}", file=sys.stderr)

        if group.rank == 0:
            print(json.dumps(centres.tolist()))


if __name__ == "__main__":
    main()
