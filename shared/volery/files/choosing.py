"""Which files `--send` means, and where each lies in the job's folder."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from volery.errors import VoleryError
from volery.files.listing import Entry
from volery.files.packing import Found, children, describe
from volery.files.text import lines_of

IGNORE_FILE = ".voleryignore"

_ALWAYS = GitIgnoreSpec.from_lines(
    [".git", "__pycache__/", "volery-results-*/", ".volery-partial-*/"]
)

_Rules = tuple[tuple[str, GitIgnoreSpec], ...]
"""Patterns, each with the start of the paths that it is about. Later ones overrule earlier."""


def chosen(paths: Iterable[str | os.PathLike[str]], base: Path) -> Iterator[Found]:
    """A path inside `base` keeps its place there, and any other goes by its last name.

    What is named is sent even if it is ignored, and is followed if it is a link.
    """
    for given in paths:
        source = Path(os.path.normpath(base / given))
        top = base if source.is_relative_to(base) else source.parent
        place = source.relative_to(top)
        if not os.fspath(given) or not source.exists():
            raise VoleryError("invalid", f"there is no file or folder {os.fspath(given)!r}")
        rules: _Rules = (("", _ALWAYS),)
        for folder in reversed(place.parents):
            path = "/".join(folder.parts)
            if top == base:
                rules = _with_rules_of(str(top / folder), path, rules)
            if path:
                yield Found(Entry(path, "folder"), str(top / folder))
        if not (named := describe(str(source.resolve()), "/".join(place.parts), source.stat())):
            raise VoleryError("invalid", f"{source} is neither a file nor a folder")
        if named.entry.path:
            yield named
        if named.entry.kind == "folder":
            yield from _below(named, rules)


def _below(top: Found, rules: _Rules) -> Iterator[Found]:
    folders = [(top, rules)]
    while folders:
        (entry, source), rules = folders.pop()
        rules = _with_rules_of(source, entry.path, rules)
        for found in children(source, entry.path):
            if not _is_ignored(found, rules):
                yield found
                if found.entry.kind == "folder":
                    folders.append((found, rules))


def _with_rules_of(folder: str, path: str, rules: _Rules) -> _Rules:
    if not (file := Path(folder, IGNORE_FILE)).is_file():
        return rules
    try:
        patterns = GitIgnoreSpec.from_lines(lines_of(file))
    except ValueError as error:
        raise VoleryError("invalid", f"{file}: {error}") from None
    return (*rules, (path and f"{path}/", patterns))


def _is_ignored(found: Found, rules: _Rules) -> bool:
    """Unless a pattern decides, a virtual environment is: it would not work on a node."""
    is_folder = found.entry.kind == "folder"
    path = found.entry.path + "/" * is_folder
    for start, patterns in reversed(rules):
        if (verdict := patterns.check_file(path.removeprefix(start)).include) is not None:
            return verdict
    return is_folder and os.path.exists(os.path.join(found.source, "pyvenv.cfg"))
