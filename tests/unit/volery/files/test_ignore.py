"""What `--send` leaves behind. Ignore patterns are held to what git itself chooses."""

import itertools
import os
import random
import shutil
import subprocess

import pytest

from tests.support.files import lay_out
from volery.files.choosing import chosen
from volery.files.ignore import IgnoreFile

NAMES = ["a", "b", "ab", "a.log", "é", "a b", "a ", "#a", "!a", "[a]", "*", "-"]
PIECES = [
    *("a", "b", "a.log", "é", "a b", "*", "*", "**", "**", "***", "?", "??", "*.log", "a*", "*b"),
    *("[ab]", "[!a]", "[^a]*", "[a-c]b", "[]a]", "[a-]", "[c-a]", "[[:alpha:]]", "[[:no:]]", "[a"),
    *("\\*", "\\#a", "\\!a", "\\[a]", "a\\ ", "a ", "a\\", "", "*a*b*", "[\\-]", "#a", "[/a]"),
]
IDIOMS = [
    ["*", "!*/", "!*.log"],
    ["a/*", "!a/b"],
    ["a/", "!a/b"],
    ["a/**", "!a/**/", "!a/**/a.log"],
    ["/*", "!/a", "/a/*", "!/a/b"],
    ["**/a/b", "a/**/ab"],
    ["*/"],
    ["**/"],
    ["a/**/"],
    ["/", "!", " "],
]


def files_sent(folder, *paths, **options):
    found = chosen(paths or ["."], folder, **options)
    return sorted({it.entry.path for it in found if it.entry.kind != "folder"})


def a_pattern(dice):
    path = "/".join(dice.choices(PIECES, k=dice.choice([1, 1, 1, 2, 2, 3])))
    return dice.choice(["", "", "", "!", "/", "!/"]) + path + dice.choice(["", "", "/"])


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_patterns_choose_exactly_the_files_that_git_does(tmp_path):
    folders = ["", "a/", "b/", "a/a/", "a/b/", "a/a/b/"]
    paths = (folder + name for folder, name in itertools.product(folders, NAMES))
    lay_out(tmp_path, {path: "" for path in paths if f"{path}/" not in folders})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    listing = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.voleryignore"]
    dice, outcomes = random.Random(1), set()
    randoms = ([a_pattern(dice) for _ in range(dice.randint(1, 4))] for _ in range(600))

    for number, lines in enumerate([*IDIOMS, *randoms]):
        inner = [a_pattern(dice)] if number % 3 == 2 else []
        rules = {".voleryignore": "\n".join(lines), "a/.voleryignore": "\n".join(inner)}
        lay_out(tmp_path, rules)
        by_git = os.fsdecode(subprocess.check_output(listing, cwd=tmp_path)).split("\0")[:-1]

        assert files_sent(tmp_path) == sorted(by_git), rules
        outcomes.add(tuple(by_git))
    assert len(outcomes) > 100


def test_many_stars_cannot_make_a_match_take_for_ever():
    assert IgnoreFile([b"*a" * 40 + b"*b"]).ignores(b"a" * 250, is_folder=False) is None


def test_secrets_stay_behind_unless_they_are_named(tmp_path):
    key, left = "-----BEGIN RSA PRIVATE KEY-----", []
    secrets = {".env": "", "app/.env.local": "", ".aws/credentials": "", "tls/server.key": key}
    secrets |= {"client.json": '{"password": "x"}', "id_ed25519": ""}
    harmless = {".env.example": "", "tls/ca.pem": "CERTIFICATE", "app/client.json": "{}"}
    lay_out(tmp_path, secrets | harmless | {".voleryignore": "!*", ".git/HEAD": ""})

    assert files_sent(tmp_path, on_secret=left.append) == sorted([*harmless, ".voleryignore"])
    assert sorted(left) == sorted(name.removesuffix("/credentials") for name in secrets)
    assert {".env", ".aws/credentials"} <= set(files_sent(tmp_path, ".", ".env", ".aws"))
