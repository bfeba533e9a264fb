"""Lists the files of one commit, and makes a private copy of them that the task cannot change."""

import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from volery.errors import VoleryError
from volery.files.blobs import off_loop, working_in
from volery.files.listing import Entry
from volery.files.packing import SourceFile, everything_in
from volery_services.agent import layout
from volery_services.agent.files import checkpoints, results, saving, trees

_TRIES = 3
_OPEN_FILES = 64


class Snapshot(NamedTuple):
    """A rank's checkpoint folder, together with the results that it has so far."""

    state: list[SourceFile]
    results: list[SourceFile]
    """The contents of `$VOLERY_RESULTS_DIR`."""
    named: list[SourceFile]
    unasked: list[SourceFile]
    removed: list[str]
    lacks_results: bool

    def with_unasked(self, unasked: list[SourceFile]) -> "Snapshot":
        lacks_results = self.lacks_results or len(unasked) < len(self.unasked)
        return self._replace(unasked=unasked, lacks_results=lacks_results)

    @property
    def sources(self) -> list[SourceFile]:
        return [*self.state, *self.results, *self.named, *self.unasked]

    @property
    def contents(self) -> checkpoints.Contents:
        """The files as a saved checkpoint lays them out."""
        extras = results.under_folder(checkpoints.RESULTS, self.results)
        extras += results.under_folder(checkpoints.START_FOLDER, [*self.named, *self.unasked])
        if self.lacks_results:
            extras.append(SourceFile(Entry(checkpoints.LEFT_OUT, "file"), ""))
        else:  # A sent file that was renamed must not come back under its old name too.
            removed = results.as_empty_files(self.removed)
            extras += results.under_folder(checkpoints.REMOVED, removed)
        unasked_bytes = sum(found.entry.size for found in self.unasked)
        return checkpoints.Contents([*self.state, *extras], bool(extras), unasked_bytes)

    @classmethod
    def from_json(cls, fields: Sequence[object]) -> "Snapshot":
        def files(rows: object) -> list[SourceFile]:
            assert isinstance(rows, list)
            return [SourceFile(Entry(*entry), *rest) for entry, *rest in rows]

        state, own, named, unasked, removed, lacks_results = fields
        assert isinstance(removed, list)
        listed = files(state), files(own), files(named), files(unasked)
        return cls(*listed, removed, bool(lacks_results))


Save = Callable[[Snapshot], Awaitable[None]]


async def save_live(
    folder: Path, rules: results.ResultRules | None, lacks_results: bool, save: Save
) -> None:
    """Call `save` with the files in a keeper's folder. Run it within `Tenant.file_access`."""
    for tries_left in reversed(range(_TRIES)):
        gathered = await saving.gather(folder, rules)
        named = gathered.named if rules and rules.is_temporary else []
        lacks = lacks_results or bool(gathered.unreadable)
        try:
            with saving.as_volery_error():
                state = await off_loop(list[SourceFile], everything_in(folder / layout.CHECKPOINT))
            removed = list(gathered.removed)
            snapshot = Snapshot(state, gathered.own, named, gathered.unasked, removed, lacks)
            return await save_what_fits(snapshot, save, may_retry=bool(tries_left))
        except VoleryError as error:
            # The rank may keep writing results during a commit, so retry if one changed.
            if not tries_left or error.code not in ("conflict", "invalid"):
                raise
    return None


async def save_what_fits(snapshot: Snapshot, save: Save, may_retry: bool = False) -> None:
    """Call `save` with fewer and fewer unasked results, until it accepts them."""

    async def save_with(unasked: list[SourceFile]) -> None:
        with saving.as_volery_error():
            await save(snapshot.with_unasked(unasked))

    gathered = results.GatheredResults([], [], snapshot.unasked, [], [])
    await results.store_what_fits(gathered, save_with, may_retry)


async def copy(snapshot: Snapshot, folder: Path) -> Snapshot:
    """Copy the files into the agent's `folder` under numbers, and return the snapshot of those.

    The agent creates each file, and a thread with the rank's rights reads the source into it.
    """
    sizes = {it.source: it.entry.size for it in snapshot.sources if it.entry.size}
    copies = {source: f"{folder}/{number}" for number, source in enumerate(sizes)}
    remaining = iter(sizes)
    while sources := list(itertools.islice(remaining, _OPEN_FILES)):
        with contextlib.ExitStack() as stack:
            with working_in(None):
                files = await off_loop(_create, [copies[it] for it in sources], stack)
            steps = (_copying(it, sizes[it], file) for it, file in zip(sources, files, strict=True))
            await trees.in_slices(itertools.chain.from_iterable(steps))

    def moved(files: list[SourceFile]) -> list[SourceFile]:
        return [SourceFile(it.entry, copies.get(it.source, "")) for it in files]

    state, own, named, unasked = map(moved, snapshot[:4])
    return snapshot._replace(state=state, results=own, named=named, unasked=unasked)


def _create(paths: list[str], stack: contextlib.ExitStack) -> list[BinaryIO]:
    return [stack.enter_context(open(path, "xb", 0)) for path in paths]


def _copying(source: str, size: int, copy: BinaryIO) -> Iterator[None]:
    with open(source, "rb", 0, opener=trees.open_no_follow) as file:
        while size:
            if not (copied := trees.copy_some(file.fileno(), copy.fileno(), size)):
                raise VoleryError("conflict", f"{source} changed while it was being read")
            size -= copied
            yield
