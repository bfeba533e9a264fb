"""Selects the files that `--send` uploads, leaving out ignored files and likely secrets."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from volery import limits
from volery.errors import VoleryError
from volery.files.ignore import IgnoreFile
from volery.files.lines import read_lines
from volery.files.packing import SourceFile, children, describe
from volery.transport.home import AGENT_CREDENTIAL, CLIENT_CREDENTIAL, SERVICE_CREDENTIAL

IGNORE_FILE = ".voleryignore"

_NEVER_SENT = IgnoreFile([b".git", b"volery-results-*/", b"volery-checkpoint-*/", b".volery-*-*"])

_Rules = tuple[tuple[str, IgnoreFile], ...]
"""The ignore files in force, each with its folder's path prefix. Later ones take precedence."""

_SECRET_NAMES = IgnoreFile(
    b"""
    .env .env.* !.env.example !.env.sample !.env.template !.env.dist .envrc
    .netrc .pgpass .pypirc .npmrc .git-credentials .s3cfg .vault-token kaggle.json
    .ssh .gnupg .aws .azure .kube **/.docker/config.json **/.config/gcloud **/huggingface/token
    id_rsa id_dsa id_ecdsa id_ed25519 *.p12 *.pfx
    """.split()
)
_CREDENTIALS = (AGENT_CREDENTIAL, CLIENT_CREDENTIAL, SERVICE_CREDENTIAL)


def select_files(
    paths: Iterable[str | os.PathLike[str]],
    base: Path,
    on_secret: Callable[[str], None] = lambda _: None,
) -> Iterator[SourceFile]:
    """Yield the files to send for `paths`, and call `on_secret` with each secret that is skipped.

    A path that is named explicitly is sent even if it is ignored or secret, and is followed if it
    is a symbolic link.
    """
    for given in paths:
        source = Path(os.path.normpath(base / given))
        top = top_of(source, base)
        relative = source.relative_to(top)
        if not os.fspath(given) or not source.exists():
            raise VoleryError("invalid", f"there is no file or folder {os.fspath(given)!r}")
        rules: _Rules = ()
        for folder in reversed(relative.parents):
            path = "/".join(folder.parts)
            if top == base:
                rules = _with_rules_of(str(top / folder), path, rules)
            if path and (parent := describe(str(top / folder), path, (top / folder).stat())):
                yield parent
        if not (named := describe(str(source.resolve()), "/".join(relative.parts), source.stat())):
            raise VoleryError("invalid", f"{source} is neither a file nor a folder")
        if named.entry.path:
            yield named
        if named.entry.kind == "folder":
            yield from _walk_unignored(named, rules, on_secret)


def top_of(source: Path, base: Path) -> Path:
    """Return the folder that `source` is sent relative to: `base` if inside it, else its parent."""
    return base if source.is_relative_to(base) else source.parent


def is_rebuilt_by_python(found: SourceFile) -> bool:
    """Return whether this is a `__pycache__` or a virtual environment, which are not portable."""
    return found.entry.kind == "folder" and (
        os.path.basename(found.entry.path) == "__pycache__"
        or os.path.exists(os.path.join(found.source, "pyvenv.cfg"))
    )


def _walk_unignored(
    top: SourceFile, rules: _Rules, on_secret: Callable[[str], None]
) -> Iterator[SourceFile]:
    folders = [(top, rules)]
    while folders:
        (entry, source, _), rules = folders.pop()
        rules = _with_rules_of(source, entry.path, rules)
        for found in children(source, entry.path):
            if _is_ignored(found, rules):
                continue
            if _is_secret(found):
                on_secret(found.entry.path)
                continue
            yield found
            if found.entry.kind == "folder":
                folders.append((found, rules))


def _with_rules_of(folder: str, path: str, rules: _Rules) -> _Rules:
    if not (file := Path(folder, IGNORE_FILE)).is_file():
        return rules
    patterns = IgnoreFile(line.encode() for line in read_lines(file))
    return (*rules, (path and f"{path}/", patterns))


def _is_ignored(found: SourceFile, rules: _Rules) -> bool:
    path, is_folder = found.entry.path, found.entry.kind == "folder"
    if _NEVER_SENT.ignores(os.fsencode(path), is_folder):
        return True
    for prefix, patterns in reversed(rules):
        is_ignored = patterns.ignores(os.fsencode(path.removeprefix(prefix)), is_folder)
        if is_ignored is not None:
            return is_ignored
    return is_rebuilt_by_python(found)


def _is_secret(found: SourceFile) -> bool:
    entry = found.entry
    if _SECRET_NAMES.ignores(os.fsencode(entry.path), entry.kind == "folder"):
        return True
    # Harmless files, such as certificates, have these names too, so check the content.
    name = os.path.basename(entry.path)
    if name in _CREDENTIALS:
        return _contains(found, b'"password"')
    return name.endswith((".pem", ".key", "credentials.json")) and _contains(found, b"PRIVATE KEY")


def _contains(found: SourceFile, text: bytes) -> bool:
    if 0 < found.entry.size <= limits.CREDENTIAL_BYTES:
        with contextlib.suppress(OSError), open(found.source, "rb") as file:
            return text in file.read()
    return False
