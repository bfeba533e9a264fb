"""Small programs give the same output, exit code and files through Volery as they do locally."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.agent.parity.kit import in_a_shell
from tests.support.files import lay_out, tree

pytestmark = pytest.mark.slow

PROJECT = {
    "data/words.txt": "pear\nApple\nfig\néclair\napple\n",
    "data/table.csv": "name,n\na,1\nb,2\nc,3\n",
    "data/private.txt": "for its owner\n",
    "data/naïve name.txt": "spaces\n",
    "helper.py": "def greet(name): return f'hello {name}'\n",
    "main.py": "import sys, helper\nprint(helper.greet(sys.argv[1]), sys.argv[0], __name__)\n",
    "src/tool.py": (
        "import pathlib, sibling\nhere = pathlib.Path(__file__).parent\n"
        "(here / 'made.txt').write_text(sibling.TEXT + pathlib.Path(__file__).name)\n"
        "print(sorted(name for name in globals() if name[0] != '_'))\n"
    ),
    "src/sibling.py": "TEXT = 'from beside it: '\n",
    "pkg/__init__.py": "",
    "pkg/__main__.py": "from . import __name__ as name\nprint(name)\n",
    "pool.py": (
        "import multiprocessing\ndef square(n): return n * n\nif __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(2) as pool:\n"
        "        print(pool.map(square, range(5)))\n"
    ),
    "fails.py": "def divide():\n    return 1 / 0\nprint('before')\ndivide()\n",
    "bin/build.sh": '#!/bin/sh\ncd "$(dirname "$0")"\necho "$0 $#" > built.txt\nls\n',
    "bin/strict.sh": (
        '#!/usr/bin/env bash\nset -eu\nsource "$(dirname "${BASH_SOURCE[0]}")/lib.sh"\n'
        'if [[ ${BASH_SOURCE[0]} == "$0" ]]; then main "$@"; fi\nno-such-program\n'
    ),
    "bin/lib.sh": 'main() { printf "[%s]" "$@" "$LINENO"; }\n',
    "bin/sum.awk": '#!/usr/bin/awk -f\nBEGIN { FS = "," } { sum += $2 } END { print sum }\n',
    "bin/beside.pl": '#!/usr/bin/perl\nuse FindBin;\nprint -e "$FindBin::Bin/lib.sh" ? 1 : 0;\n',
    "Makefile": "out.txt: data/table.csv\n\tcp $< $@\n\nold.txt: data/words.txt\n\tfalse\n",
    "old.txt": "newer than its source\n",
}
PROGRAMS = {
    "nothing": "{} -- true",
    "exit code": "{} -- sh -c 'echo out; echo err >&2; exit 42'",
    "arguments": """{} -- printf '[%s]' '' 'a b' '*' '$HOME' '{{}}' '{{"a":{{}}}}' é""",
    "binary output": "{} -- python3 -c 'import sys; sys.stdout.buffer.write(bytes(range(256)))'",
    "much output": "{} -- seq 200000",
    "no newline": "{} -- printf abc",
    "reopened streams": "{} -- sh -c 'echo a; echo b > /dev/stdout; echo c > /dev/stderr'",
    "closed pipe": "{} -- sh -c 'yes | head -n 2'",
    "piped input": "printf 'a\\nb\\nc\\n' | {} -- wc -l",
    "file as input": "{} -- sort < data/words.txt",
    "large input": "seq 400000 | {} -- sha256sum",
    "input by name": "echo hi | {} -- cat /dev/stdin",
    "partly read input": "seq 3 | ({} -- sh -c 'read line; echo got $line'; cat)",
    "partly read file": "({} -- sh -c 'read line'; cat) < data/words.txt",
    "unread input": "seq 2 | while read n; do {} -- echo $n; done",
    "locale": "LC_ALL=C.UTF-8 {} -- wc -m data/words.txt",
    "c locale": "LC_ALL=C {} -- wc -m data/words.txt",
    "time zone": "TZ=XYZ-9 {} -- date -d @0",
    "umask": "umask 077; {} -- sh -c 'umask; mkdir new; echo x > new/file'",
    "modes and times": "{} -- stat -c '%n %a %y' data data/private.txt bin/build.sh",
    "set modes and times": "{} -- sh -c 'echo x > f; chmod 751 f; touch -d @1000 f'",
    "make": "{} -- env -u MAKELEVEL -u MAKEFLAGS make out.txt old.txt",
    "new files": "{} -- sh -c 'mkdir -p outputs/deep empty; echo w > outputs/deep/model.pt'",
    "changed in place": "{} -- sh -c 'echo more >> data/table.csv; sed -i s/fig/FIG/ data/w*'",
    "same size and time": "{} -- sh -c 'cp -p old.txt t; echo N 1<>old.txt; touch -r t old.txt'",
    "copied folder": "{} -- cp -a data copy",
    "links": "{} -- sh -c 'ln -s data/table.csv link; ln old.txt hard; cat link latest'",
    "odd names": '{} -- sh -c \'cat data/na*; touch -- -x "$(printf "a\\nb\\377")"\'',
    "files of a failure": "{} -- sh -c 'echo partial > log.txt; exit 3'",
    "archive": "{} -- sh -c 'tar -c --sort=name --owner=0 --group=0 data | gzip -n > data.tgz'",
    "slow substitution": "{} -- bash -c 'seq 9999 > >(sleep 1; gzip -n > out.gz)'; sleep 2",
    "python module": "{} -- python3 -m pkg",
    "python script": "{0} {1}main.py world",
    "python script in a folder": "{0} {1}src/tool.py",
    "python processes": "{0} {1}pool.py",
    "python traceback": "{0} {1}fails.py 2>&1 | sed 's/\".*\\//\"/'",
    "shell script": "{} bin/build.sh a 'b c'",
    "bash script": "{} ./bin/strict.sh a 'b c'",
    "awk script": "{} bin/sum.awk data/table.csv",
    "perl script": "{} bin/beside.pl",
}
"""`{}` is what runs the command, and `{1}` the interpreter that a local script needs."""
PLACES = {"local": "env", "shared": "volery run", "sent": "volery run --send ."}


def project(folder):
    lay_out(folder, PROJECT)
    (folder / "latest").symlink_to("data/table.csv")
    (folder / "data/private.txt").chmod(0o600)
    for path in (folder / "bin").iterdir():
        path.chmod(0o750)
    for path in folder.rglob("*"):
        os.utime(path, ns=(0, 10**18 + 123 * (path.name == "old.txt")))
    return folder


def files_in(folder):
    """Describe the folder's files, with their modes and any times that were set on purpose."""

    def attributes(status):
        return stat.S_IMODE(status.st_mode), status.st_mtime < 1.5e9 and status.st_mtime_ns

    contents = {name: data for name, data in tree(folder).items() if "__pycache__" not in name}
    return {
        name: data if isinstance(data, str) else (data, attributes((folder / name).stat()))
        for name, data in contents.items()
    }


def outcome(cluster, folder, program):
    python = "python3 " if folder.name == "local" else ""
    done = in_a_shell(cluster, project(folder), program.format(PLACES[folder.name], python))
    fetched = {}
    for results in folder.glob("volery-results-*"):
        fetched |= files_in(results)
        shutil.rmtree(results)
    errors = [line for line in done.stderr.splitlines() if not line.startswith("volery: results")]
    return done.returncode, done.stdout, errors, files_in(folder) | fetched


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_program_does_what_it_does_locally(shared, tmp_path, program):
    with ThreadPoolExecutor() as threads:
        runs = [threads.submit(outcome, shared, tmp_path / place, program) for place in PLACES]
    local, in_shared_folder, with_sent_files = (run.result() for run in runs)

    assert local[0] in (0, 3, 42) or "no-such-program" in local[2][-1]
    assert in_shared_folder == local
    assert with_sent_files == local
