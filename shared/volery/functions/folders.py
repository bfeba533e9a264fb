"""Gives each call of a batch an empty checkpoint, results and scratch folder.

The paths stay the same and their contents are swapped, since a module may have read the variables
when it was imported. The outcomes lie among the task's results, so a checkpoint saves them too. A
restored checkpoint therefore belongs to the first call that has no outcome.
"""

import contextlib
import os
import shutil
from pathlib import Path

from volery.functions import formats


class CallFolders:
    def __init__(self, *, has_sent_files: bool) -> None:
        """This changes the variables that the calls will see."""
        self.results = Path(os.environ["VOLERY_RESULTS_DIR"])
        self._checkpoint = os.environ["VOLERY_CHECKPOINT_DIR"]
        self._current = os.environ["VOLERY_RESULTS_DIR"] = str(self.results / "current-call")
        sent = Path(os.environ["VOLERY_SCRATCH"])
        self._sent = {path.name: path for path in sent.iterdir()} if has_sent_files else {}
        self._scratch = os.environ["VOLERY_SCRATCH"] = os.environ["VOLERY_CALL_SCRATCH"]
        os.makedirs(self._current, exist_ok=True)
        self._reset_scratch()

    def finish_call(self, number: int) -> None:
        """Keep the results of the call with this number, and clear the rest for the next one."""
        if _names_in(self._current):
            _remove(kept := self.results / formats.call_folder(number))
            os.rename(self._current, kept)
            os.mkdir(self._current)
        _empty(self._checkpoint)
        names = _names_in(self._scratch)
        links = (os.path.islink(os.path.join(self._scratch, name)) for name in names)
        if self._sent.keys() != set(names) or not all(links):
            self._reset_scratch()

    def start_again_at(self, numbers: range) -> None:
        """Drop what a restored checkpoint holds of these calls, which are to be made anew."""
        for name in set(os.listdir(self.results)).intersection(map(formats.call_folder, numbers)):
            _remove(self.results / name)
        _empty(self._current)
        _empty(self._checkpoint)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self._current)

    def _reset_scratch(self) -> None:
        """A task finds its sent files in its scratch folder, so a call does too."""
        _empty(self._scratch)
        for name, path in self._sent.items():
            os.symlink(path, os.path.join(self._scratch, name))


def _names_in(folder: str) -> list[str]:
    """A call may have removed the folder, which is then made again."""
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        os.mkdir(folder, 0o700)
        return []


def _empty(folder: str) -> None:
    for name in _names_in(folder):
        _remove(Path(folder, name))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        for folder, _, _ in os.walk(path):
            os.chmod(folder, 0o700)
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
