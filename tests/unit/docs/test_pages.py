"""Examples that need other machines cannot be run here, but are held to the real commands."""

import ast
import itertools
import re
import shlex

import pytest
import typer.main
import yaml

from tests.support.manual import PAGES, blocks, exchanges, prose
from volery_services.cli.main import app

pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

VOLERY = typer.main.get_command(app)
_IN_A_SHELL = re.compile(r"(?:^|[|;&] |sudo |=\S+ )volery ([^|;&#<>\n]*)", re.MULTILINE)


def commands(text):
    """The words after each `volery`, in blocks and in running text."""
    for language, content in blocks(text):
        typed = [content] if language == "sh" else [command for command, _ in exchanges(content)]
        for found in _IN_A_SHELL.findall("\n".join(typed).replace("\\\n", "")):
            yield shlex.split(re.sub("'[^']*'?", "text", found))
    yield from map(str.split, re.findall(r"`volery\s([^`]+)`", prose(text)))


def unknown_words(words):
    command, words = VOLERY, [word.strip("[]") for word in words]
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        if (command := command.commands.get(name := words.pop(0))) is None:
            return [name]
    known = {"--help"}.union(*(option.opts + option.secondary_opts for option in command.params))
    own = itertools.takewhile(lambda word: word != "--", words)
    return [word for word in own if word.startswith("--") and word.partition("=")[0] not in known]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_its_commands_and_flags_exist(page):
    assert [word for words in commands(page.read_text()) for word in unknown_words(words)] == []


def test_its_python_and_yaml_parse(page):
    parsers = {"python": ast.parse, "yaml": yaml.safe_load}

    assert all(parsers[kind](text) for kind, text in blocks(page.read_text()) if kind in parsers)


def test_its_links_lead_somewhere(page):
    def is_sound(path, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose(page.read_text()))

    assert [link for link in set(links) if not is_sound(*link)] == []
