"""Matches paths against the patterns of one ignore file, exactly as git does.

Like git, it works on bytes and tests one path at a time, so the caller must not enter an ignored
folder. Libraries that test all of a path's parents at once differ from git on patterns like `a/*`.
"""

import re
import string
from collections.abc import Iterable, Iterator

_TOKEN = re.compile(rb"\\.|\*+|\[(?>[!^]?\]?(?:\[:[^\]]*:\]|\\.|[^\]\\])*)\]|.", re.DOTALL)
_SET_MEMBER = re.compile(rb"\[:([^\]]*):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_TRAILING_SPACES = re.compile(rb"((?:\\.|[^ ]| (?! *$))*)", re.DOTALL)
_CLASSES = {
    b"alnum": string.ascii_letters + string.digits,
    b"alpha": string.ascii_letters,
    b"blank": " \t",
    b"cntrl": "".join(map(chr, (*range(32), 127))),
    b"digit": string.digits,
    b"graph": string.ascii_letters + string.digits + string.punctuation,
    b"lower": string.ascii_lowercase,
    b"print": string.ascii_letters + string.digits + string.punctuation + " ",
    b"punct": string.punctuation,
    b"space": " \t\n\r",
    b"upper": string.ascii_uppercase,
    b"xdigit": string.hexdigits,
}
_NO_MATCH = b"(?!)"
"""A regular expression that never matches, which is how git treats a malformed pattern."""


class IgnoreFile:
    def __init__(self, lines: Iterable[bytes]) -> None:
        self._ignores: list[bool] = []
        groups = []
        for line in reversed(list(lines)):  # The last pattern that matches decides.
            stripped = _TRAILING_SPACES.match(line)
            if (pattern := stripped[1] if stripped else b"") and not pattern.startswith(b"#"):
                self._ignores.append(not pattern.startswith(b"!"))
                groups.append(b"(%b)" % _translate(pattern.removeprefix(b"!")))
        self._pattern = re.compile(b"|".join(groups) or _NO_MATCH, re.DOTALL)

    def ignores(self, path: bytes, is_folder: bool) -> bool | None:
        """Return whether `path`, relative to the ignore file, is ignored; None if unmatched."""
        found = self._pattern.fullmatch(path + b"/" * is_folder)
        return self._ignores[found.lastindex - 1] if found and found.lastindex else None


def _translate(pattern: bytes) -> bytes:
    """Return a regular expression for a pattern. It expects a folder's path to end with a slash."""
    end = b"/" if pattern.endswith(b"/") else b"/?"
    pattern = pattern.removesuffix(b"/")
    start = b"" if b"/" in pattern else b"(?>(?:[^/]*/(?=.))*)"
    *folders, last = _split_components(_TOKEN.findall(pattern.removeprefix(b"/")))
    middle = [
        b"(?:[^/]+/)*" if _is_globstar(part) else _name_regex(part) + b"/" for part in folders
    ]
    name = b"[^/]+(?:/[^/]+)*" if _is_globstar(last) else _name_regex(last)
    return b"".join((start, *middle, name, end))


def _split_components(tokens: list[bytes]) -> list[list[bytes]]:
    parts: list[list[bytes]] = [[]]
    for token in tokens:
        if token in (b"/", b"\\/"):
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def _is_globstar(tokens: list[bytes]) -> bool:
    return len(tokens) == 1 and tokens[0].startswith(b"**")


def _name_regex(tokens: list[bytes]) -> bytes:
    """Translate one path component. Atomic groups prevent exponential backtracking."""
    runs = [b""]
    for token in tokens:
        if token.startswith(b"*"):
            runs.append(b"")
        else:
            runs[-1] += _token_regex(token)
    middle = (b"(?>[^/]*?%b)" % run for run in runs[1:-1])
    last = b"[^/]*" + runs[-1] if len(runs) > 1 else b""
    return b"".join((b"(?=[^/])", runs[0], *middle, last))


def _token_regex(token: bytes) -> bytes:
    if token in (b"[", b"\\"):
        return _NO_MATCH
    if token == b"?":
        return b"[^/]"
    if not token.startswith(b"["):
        return re.escape(token[-1:])
    is_negated = token[1:2] in b"!^"
    try:
        members = set(_set_members(token[1 + is_negated : -1]))
    except KeyError:
        return _NO_MATCH
    allowed = (set(range(256)) - members if is_negated else members) - {ord("/")}
    return b"[%b]" % re.escape(bytes(sorted(allowed))) if allowed else _NO_MATCH


def _set_members(body: bytes) -> Iterator[int]:
    for found in _SET_MEMBER.finditer(body):
        if found[1] is not None:
            yield from _CLASSES[found[1]].encode()
        else:
            yield found[2][0]
            yield from range(found[2][0], (found[3] or found[2])[0] + 1)
