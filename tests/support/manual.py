"""Splits the manual's pages into code blocks, prose and console transcripts."""

import re

from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(text):
    """Each fenced block's language and content."""
    return _BLOCK.findall(text)


def prose(text):
    return _BLOCK.sub("", text)


def exchanges(transcript):
    """Each command of a `console` block, and the output shown under it."""
    return [part.split("\n", 1) for part in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]]
