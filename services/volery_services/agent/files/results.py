"""Works out which of a rank's files are its results, for the store and for its checkpoints.

Results are *asked for* if they are in `$VOLERY_RESULTS_DIR` or the job names them. If a task has
none, lacks a named one or ran Python calls, the files that it wrote to a scratch folder are kept.
These *unasked* results never fail a task: as many are kept as there is space for.
"""

import itertools
import json
import math
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from volery import limits
from volery.errors import VoleryError
from volery.files.ignore import IgnoreFile
from volery.files.listing import Entry
from volery.files.packing import SourceFile, describe, everything_in
from volery.files.selection import is_rebuilt_by_python
from volery.units import Size
from volery.wire import Message
from volery_services.agent import layout

Baseline = dict[str, list[object]]
"""The state of each file in the scratch folder before the rank started, by path."""

_BUDGETS = (
    128 * limits.GIB,
    16 * limits.GIB,
    2 * limits.GIB,
    256 * limits.MIB,
    16 * limits.MIB,
    limits.MIB,
    0,
)
"""The successive size limits to try for unasked results, when storing all of them fails."""
_WILDCARD = re.compile(r"[*?\[\\]")
_ABOVE_START_FOLDER = "above-start-folder"
_FEWER_FILES = limits.BLOB_FILES // 4


class ResultRules(Message):
    """Says where to find a rank's results, in addition to `$VOLERY_RESULTS_DIR`."""

    start_folder: str
    is_temporary: bool
    """Whether the start folder is the scratch folder, which will be deleted."""
    named: tuple[str, ...] = ()
    output: str | None = None
    """The job's output file, if it lies in a temporary start folder."""
    keeps_changes: bool = False
    """Files that the rank writes to the scratch folder may be stored as unasked results."""
    is_home: bool = False
    """Whether `HOME` is the scratch folder, so that programs keep their caches there."""
    is_for_calls: bool = False
    """The job runs Python calls, so files in its results folder do not rule out unasked results."""
    is_alone: bool = True
    """The task has only one rank, so no other could have made a named result."""
    is_first_rank: bool = True


class GatheredResults(NamedTuple):
    own: list[SourceFile]
    """The contents of `$VOLERY_RESULTS_DIR`."""
    named: list[SourceFile]
    unasked: list[SourceFile]
    missing: list[str]
    """The named results that do not exist."""
    unreadable: list[Entry]
    """Unasked results that the rank's account may not read."""
    passed_over: Sequence[Entry] = ()
    """Files written to the start folder that are not kept, because there are other results."""
    removed: Sequence[str] = ()
    """The sent files and folders that are no longer there."""


def escaped(text: str) -> str:
    """Return a glob pattern that matches exactly this text."""
    return _WILDCARD.sub(r"\\\g<0>", text)


def may_exist(folder: Path, rules: ResultRules | None) -> bool:
    """Return whether the rank may have results. This cheap check saves most tasks a thread."""
    if rules and (rules.named or rules.output):
        return True
    places = [layout.RESULTS, *([layout.SCRATCH] if rules and rules.keeps_changes else [])]
    has_files_above = rules and rules.keeps_changes and _written_above(folder)
    return bool(has_files_above) or any(has_files(folder / place) for place in places)


def baseline_of(scratch: Path) -> bytes:
    return json.dumps({it.entry.path: _version(it) for it in everything_in(scratch)}).encode()


def read_baseline(folder: Path) -> Baseline:
    try:
        return dict(json.loads((folder / layout.BASELINE).read_bytes()))
    except FileNotFoundError:
        return {}


def gather(folder: Path, rules: ResultRules | None, baseline: Baseline) -> GatheredResults:
    """Find and classify the rank's result files. Call it with the rank's rights."""
    results = folder / layout.RESULTS
    own = list(everything_in(results)) if os.path.lexists(results) else []
    if not rules:
        return GatheredResults(own, [], [], [], [])
    start, named, missing = Path(rules.start_folder), dict[str, SourceFile](), list[str]()
    searches = [(pattern, _matching(start, pattern)) for pattern in rules.named]
    if rules.output:
        searches.append(("", _at(start, Path(rules.output))))
    for pattern, matches in searches:
        is_missing = bool(pattern)
        for found in matches:
            is_missing = False
            if found.entry.kind != "link" or found.entry.path not in named:  # Prefer its target.
                named[found.entry.path] = found
        missing += [pattern] * is_missing
    if not rules.keeps_changes or (rules.named and not missing):
        return GatheredResults(own, list(named.values()), [], missing, [])
    changed, unreadable = _changed(folder / layout.SCRATCH, baseline, rules.is_home)
    above = [found for name in _written_above(folder) for found in _whole(folder, name)]
    unasked = [it for it in changed if it.entry.path not in named]
    unasked += under_folder(_ABOVE_START_FOLDER, above)
    if any(it.entry.kind != "folder" for it in own) and not (rules.is_for_calls or missing):
        passed_over = [it.entry for it in unasked if it.entry.kind != "folder"]
        return GatheredResults(own, list(named.values()), [], missing, [], passed_over)
    removed = [path for path in baseline if not os.path.lexists(folder / layout.SCRATCH / path)]
    return GatheredResults(own, list(named.values()), unasked, missing, unreadable, (), removed)


async def store_what_fits(
    gathered: GatheredResults,
    store: Callable[[list[SourceFile]], Awaitable[None]],
    may_retry: bool = False,
) -> str | None:
    """Call `store` with fewer and fewer unasked results, and return a note if any were dropped.

    Raise its error if it fails with none of them, if the store is down, or if a file changed and
    the caller `may_retry`.
    """
    choice, cause, budgets = gathered.unasked, "permission denied", iter(_BUDGETS)
    retryable = ("too_large",) if may_retry else ("too_large", "conflict", "invalid")
    while True:
        try:
            await store(choice)
            break
        except VoleryError as error:
            if not choice or error.code not in retryable:
                raise
            cause, before = error.message, len(choice)
            while len(choice) == before:
                choice = _smallest(choice, next(budgets))
    kept = {found.entry.path for found in choice}
    left = [it.entry for it in gathered.unasked if it.entry.path not in kept] + gathered.unreadable
    return describe_loss(left, cause) if left else None


def describe_loss(entries: Sequence[Entry], cause: str) -> str:
    files = [entry for entry in entries if entry.kind != "folder"] or entries
    largest, size = max(files, key=lambda entry: entry.size), sum(entry.size for entry in files)
    others = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
    return f"{largest.path:.100}{others} ({Size(size)}) was not stored: {cause}"


def merge_trees(own: list[SourceFile], others: Iterable[SourceFile]) -> list[SourceFile]:
    """Merge two file lists into one tree. On a name clash, the file in `others` gets a suffix."""
    kinds, files = {it.entry.path: it.entry.kind for it in own}, list(own)
    renamed = {"": ""}
    for found in sorted(others):
        parent, _, name = found.entry.path.rpartition("/")
        path = os.path.join(renamed[parent], name)
        while path in kinds and not kinds[path] == found.entry.kind == "folder":
            path += ".from-start-folder"
        renamed[found.entry.path] = path
        if path not in kinds:
            kinds[path] = found.entry.kind
            files.append(found._replace(entry=found.entry._replace(path=path)))
    return files


def under_folder(name: str, files: list[SourceFile]) -> list[SourceFile]:
    """Return the files as the contents of a new folder `name`, or nothing if there are none."""
    moved = [it._replace(entry=it.entry._replace(path=f"{name}/{it.entry.path}")) for it in files]
    return [SourceFile(Entry(name, "folder"), ""), *moved] if moved else []


def as_empty_files(paths: Sequence[str]) -> list[SourceFile]:
    """Return empty-file entries for the topmost paths, with entries for their parent folders."""
    listed = set(paths)
    tops = [Path(path) for path in paths if os.path.dirname(path) not in listed]
    folders = {parent for top in tops for parent in top.parents[:-1]}
    entries = [Entry(str(it), "folder") for it in folders] + [Entry(str(it), "file") for it in tops]
    return [SourceFile(entry, "") for entry in entries]


def has_files(folder: Path) -> bool:
    try:
        return bool(os.listdir(folder))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def _written_above(folder: Path) -> list[str]:
    """Return the names that the rank has written to `..`, which is its keeper's folder."""
    try:
        return [name for name in os.listdir(folder) if not layout.is_own_file(name)]
    except OSError:
        return []


def _whole(folder: Path, name: str) -> Iterator[SourceFile]:
    if found := describe(f"{folder}/{name}", name, os.lstat(folder / name)):
        yield found
        yield from everything_in(folder / name, name) if found.entry.kind == "folder" else ()


def _version(found: SourceFile) -> list[object]:
    entry = found.entry
    if entry.kind == "folder":
        return [entry.kind]
    return [entry.kind, entry.size, entry.target, entry.mtime_ns, found.ctime_ns]


def _matching(start: Path, pattern: str) -> Iterator[SourceFile]:
    """Yield the files that match a path or pattern. Wildcards do not follow links to folders."""
    parts = Path(pattern).parts
    fixed = Path(*itertools.takewhile(lambda part: not _WILDCARD.search(part), parts))
    if (start / pattern).exists() or len(fixed.parts) == len(parts):
        yield from _at(start, Path(pattern))
    elif (start / fixed).is_dir():
        matcher = IgnoreFile([b"/" + os.fsencode(Path(pattern))])
        depth = math.inf if "**" in pattern else len(parts)
        inside: set[str] = set()
        present = everything_in(
            (start / fixed).resolve(),
            "/".join(fixed.parts),
            skip=lambda it: (
                it.entry.path.count("/") >= depth and os.path.dirname(it.entry.path) not in inside
            ),
        )
        for found in present:
            path, is_folder = found.entry.path, found.entry.kind == "folder"
            if path.rpartition("/")[0] in inside:
                yield found
            elif matcher.ignores(os.fsencode(path), is_folder):
                yield from _folders_above(start, Path(path))
                is_file = os.path.isfile(found.source)
                yield from _followed(start, Path(path)) if is_file else [found]
            else:
                continue
            inside |= {path} if is_folder else set()


def _at(start: Path, place: Path) -> Iterator[SourceFile]:
    """Yield the path, its parent folders and its contents. Links in the path are followed."""
    if (start / place).exists():
        yield from _folders_above(start, place)
        yield from _followed(start, place)
        if (start / place).is_dir():
            yield from everything_in((start / place).resolve(), "/".join(place.parts))


def _folders_above(start: Path, place: Path) -> Iterator[SourceFile]:
    return (found for parent in reversed(place.parents) for found in _followed(start, parent))


def _followed(start: Path, place: Path) -> Iterator[SourceFile]:
    source = os.path.realpath(start / place)
    if place.parts and (found := describe(source, str(place), os.stat(source))):
        yield found


def _changed(
    scratch: Path, baseline: Baseline, is_home: bool
) -> tuple[list[SourceFile], list[Entry]]:
    """Return the new or changed files with their parent folders, and those that are unreadable."""
    unreadable: list[Entry] = []

    def skip(found: SourceFile) -> bool:
        entry = found.entry
        if (is_home and entry.path == ".cache") or is_rebuilt_by_python(found):
            return True
        if entry.kind != "folder" and not _is_new(found, baseline):
            return True
        access = os.R_OK | (os.X_OK if entry.kind == "folder" else 0)
        if entry.kind == "link" or os.access(found.source, access, effective_ids=True):
            return False
        unreadable.append(entry)
        return True

    try:
        present = list(everything_in(scratch, skip=skip))
    except (OSError, VoleryError):  # The folder is gone, unreadable or still being changed.
        return [], [Entry("the start folder", "folder")] if os.path.lexists(scratch) else []
    return _with_folders((it for it in present if _is_new(it, baseline)), present), unreadable


def _is_new(found: SourceFile, baseline: Baseline) -> bool:
    return baseline.get(found.entry.path) != _version(found)


def _smallest(files: list[SourceFile], budget: int) -> list[SourceFile]:
    """Return the smallest files that fit in the budget, with their parent folders."""
    by_size = sorted(files, key=lambda found: found.entry.size)[:_FEWER_FILES]
    totals = itertools.accumulate(found.entry.size for found in by_size)
    fitting = (found for found, total in zip(by_size, totals, strict=True) if total < budget)
    return _with_folders(fitting, files)


def _with_folders(some: Iterable[SourceFile], everything: list[SourceFile]) -> list[SourceFile]:
    by_path, chosen = {found.entry.path: found for found in everything}, dict[str, SourceFile]()
    for found in some:
        path = found.entry.path
        while path in by_path and path not in chosen:
            chosen[path], path = by_path[path], path.rpartition("/")[0]
    return list(chosen.values())
