"""Which files `--send` means, and where each lies in the job's folder."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from volery.errors import VoleryError
from volery.files.ignore import IgnoreFile
from volery.files.lines import encoded
from volery.files.packing import Found, children, describe
from volery.files.secret_files import is_secret
from volery.files.text import lines_of

IGNORE_FILE = ".voleryignore"

_NEVER_SENT = IgnoreFile([b".git", b"volery-results-*/", b"volery-checkpoint-*/", b".volery-*-*"])

_Rules = tuple[tuple[str, IgnoreFile], ...]
"""Ignore files, each with the start of the paths that it is about. Later ones overrule earlier."""


def chosen(
    paths: Iterable[str | os.PathLike[str]],
    base: Path,
    on_secret: Callable[[str], None] = lambda _: None,
) -> Iterator[Found]:
    """Yield the files to send. `on_secret` is given the path of each secret that stays behind.

    What is named is sent even if it is ignored or secret, and is followed if it is a link.
    """
    for given in paths:
        source = Path(os.path.normpath(base / given))
        top = top_of(source, base)
        place = source.relative_to(top)
        if not os.fspath(given) or not source.exists():
            raise VoleryError("invalid", f"there is no file or folder {os.fspath(given)!r}")
        rules: _Rules = ()
        for folder in reversed(place.parents):
            path = "/".join(folder.parts)
            if top == base:
                rules = _with_rules_of(str(top / folder), path, rules)
            if path and (parent := describe(str(top / folder), path, (top / folder).stat())):
                yield parent
        if not (named := describe(str(source.resolve()), "/".join(place.parts), source.stat())):
            raise VoleryError("invalid", f"{source} is neither a file nor a folder")
        if named.entry.path:
            yield named
        if named.entry.kind == "folder":
            yield from _below(named, rules, on_secret)


def top_of(source: Path, base: Path) -> Path:
    """The folder that a sent path counts from: `base` if it lies there, and else its own parent."""
    return base if source.is_relative_to(base) else source.parent


def is_rebuilt_by_python(found: Found) -> bool:
    """Whether it is a bytecode cache or a virtual environment, which are of no use elsewhere."""
    return found.entry.kind == "folder" and (
        os.path.basename(found.entry.path) == "__pycache__"
        or os.path.exists(os.path.join(found.source, "pyvenv.cfg"))
    )


def _below(top: Found, rules: _Rules, on_secret: Callable[[str], None]) -> Iterator[Found]:
    folders = [(top, rules)]
    while folders:
        (entry, source, _), rules = folders.pop()
        rules = _with_rules_of(source, entry.path, rules)
        for found in children(source, entry.path):
            if _is_ignored(found, rules):
                continue
            if is_secret(found):
                on_secret(found.entry.path)
                continue
            yield found
            if found.entry.kind == "folder":
                folders.append((found, rules))


def _with_rules_of(folder: str, path: str, rules: _Rules) -> _Rules:
    if not (file := Path(folder, IGNORE_FILE)).is_file():
        return rules
    patterns = IgnoreFile(encoded(line, file, n) for n, line in enumerate(lines_of(file), 1))
    return (*rules, (path and f"{path}/", patterns))


def _is_ignored(found: Found, rules: _Rules) -> bool:
    path, is_folder = found.entry.path, found.entry.kind == "folder"
    if _NEVER_SENT.ignores(os.fsencode(path), is_folder):
        return True
    for start, patterns in reversed(rules):
        verdict = patterns.ignores(os.fsencode(path.removeprefix(start)), is_folder)
        if verdict is not None:
            return verdict
    return is_rebuilt_by_python(found)
