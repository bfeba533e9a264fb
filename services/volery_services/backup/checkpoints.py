"""Points a saved task at a later checkpoint if the one that the backup names has been removed.

A running task keeps only its last two checkpoints, so those in a saved state are soon removed. The
task can just as well resume from any later one.
"""

import contextlib
import os
from collections import defaultdict

from volery.messages.files import checkpoint_folder
from volery_services.backup.inventory import Inventory
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job


def latest_in(later: State, job: Job, task: int) -> list[str] | None:
    """Return the blob names of the task's latest checkpoint in a later state of this cluster."""
    same = later.jobs.get(job.id)
    kept = same.checkpoints.get(task) if same and same.token == job.token else None
    return kept[-1] if kept else None


def adopt(later: State, job: Job, task: int) -> None:
    """Replace the task's checkpoints in `job` with its latest one in the state `later`."""
    if refs := latest_in(later, job, task):
        job.checkpoints[task] = [refs]
        if later.jobs[job.id].checkpoints_have_results:
            job.note_checkpointed_results()


def adopt_survivors(saved: State, replaced: State, inventory: Inventory) -> None:
    """Give saved tasks their checkpoints from the replaced log, if the saved ones are gone."""
    for job in saved.jobs.values():
        same = replaced.jobs.get(job.id)
        for task in list(same.checkpoints if same else ()):
            own, later = job.checkpoints.get(task), latest_in(replaced, job, task)
            if not later or later in (own or ()):
                continue
            if job.spec.checkpoint_dir:
                is_better = replaced.head.at >= saved.head.at
            else:
                has_own = own and inventory.has_checkpoint(job, own[-1])
                is_better = bool(own) and not has_own and inventory.has_checkpoint(job, later)
            if is_better:
                adopt(replaced, job, task)


def find_in_shared_folders(saved: State) -> list[Job]:
    """Point saved tasks at the latest checkpoints in their `--checkpoint-dir`, if theirs are gone.

    No backup holds those files. Return the unfinished jobs whose folders cannot be read from here.
    """
    unreadable: dict[int, Job] = {}
    for job in saved.jobs.values():
        if (shared := job.spec.checkpoint_dir) and job.ended_at is None:
            for task in {*job.checkpoints, *job.running}:
                folder = checkpoint_folder(shared, job.id, job.token, task)
                try:
                    complete = _complete_checkpoints(folder, job.spec.committing_ranks)
                except OSError:
                    if task in job.checkpoints:
                        unreadable[job.id] = job
                    continue
                if complete and not any(refs in complete for refs in job.checkpoints.get(task, ())):
                    job.checkpoints[task] = complete[-2:]
                    # The files do not show if results are included.
                    job.note_checkpointed_results()
    return list(unreadable.values())


def _complete_checkpoints(folder: str, ranks: int) -> list[list[str]]:
    """Return the checkpoints that every committing rank has written, oldest first."""
    shards: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
    written_at: dict[tuple[str, int], int] = {}
    for name in os.listdir(folder):
        with contextlib.suppress(ValueError, FileNotFoundError):
            token, rank, number, digest = name.split(".")
            bytes.fromhex(digest)  # A file that is still being written has no digest yet.
            at, key = os.lstat(os.path.join(folder, name)).st_mtime_ns, (token, int(number))
            shards[key][rank], written_at[key] = name, max(at, written_at.get(key, 0))
    numbers = list(map(str, range(ranks)))
    in_order = (shards[key] for key in sorted(shards, key=lambda key: (written_at[key], key)))
    return [[found[rank] for rank in numbers] for found in in_order if found.keys() >= {*numbers}]
