"""Tests which files `--send` skips. Ignore patterns are compared with git itself."""

import itertools
import os
import random
import shutil
import subprocess

import pytest

from tests.support.files import lay_out
from volery.files.ignore import IgnoreFile
from volery.files.selection import select_files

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
    found = select_files(paths or ["."], folder, **options)
    return sorted({it.entry.path for it in found if it.entry.kind != "folder"})


def random_pattern(rng):
    path = "/".join(rng.choices(PIECES, k=rng.choice([1, 1, 1, 2, 2, 3])))
    return rng.choice(["", "", "", "!", "/", "!/"]) + path + rng.choice(["", "", "/"])


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("rounds", [60, pytest.param(600, marks=pytest.mark.slow)])
def test_patterns_choose_exactly_the_files_that_git_does(tmp_path, rounds):
    folders = ["", "a/", "b/", "a/a/", "a/b/", "a/a/b/"]
    paths = (folder + name for folder, name in itertools.product(folders, NAMES))
    lay_out(tmp_path, {path: "" for path in paths if f"{path}/" not in folders})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    listing = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.voleryignore"]
    rng, outcomes = random.Random(1), set()
    randoms = ([random_pattern(rng) for _ in range(rng.randint(1, 4))] for _ in range(rounds))

    for number, lines in enumerate([*IDIOMS, *randoms]):
        inner = [random_pattern(rng)] if number % 3 == 2 else []
        rules = {".voleryignore": "\n".join(lines), "a/.voleryignore": "\n".join(inner)}
        lay_out(tmp_path, rules)
        by_git = os.fsdecode(subprocess.check_output(listing, cwd=tmp_path)).split("\0")[:-1]

        assert files_sent(tmp_path) == sorted(by_git), rules
        outcomes.add(tuple(by_git))
    assert len(outcomes) > rounds // 6


def test_many_stars_do_not_cause_exponential_backtracking():
    assert IgnoreFile([b"*a" * 40 + b"*b"]).ignores(b"a" * 250, is_folder=False) is None


def test_secrets_are_skipped_unless_they_are_named(tmp_path):
    key, left = "-----BEGIN RSA PRIVATE KEY-----", []
    secrets = {".env": "", "app/.env.local": "", ".aws/credentials": "", "tls/server.key": key}
    secrets |= {"client.json": '{"password": "x"}', "id_ed25519": ""}
    harmless = {".env.example": "", "tls/ca.pem": "CERTIFICATE", "app/client.json": "{}"}
    lay_out(tmp_path, secrets | harmless | {".voleryignore": "!*", ".git/HEAD": ""})

    assert files_sent(tmp_path, on_secret=left.append) == sorted([*harmless, ".voleryignore"])
    assert sorted(left) == sorted(name.removesuffix("/credentials") for name in secrets)
    assert {".env", ".aws/credentials"} <= set(files_sent(tmp_path, ".", ".env", ".aws"))
