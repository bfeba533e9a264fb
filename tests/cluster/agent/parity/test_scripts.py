"""A script runs as it was submitted, and finds what lies beside it."""

import os

import pytest

from tests.support.files import complete, lay_out, shell, tree

SCRIPTS = {
    "job.sh": '#!/bin/bash\necho TEXT $(cat "$(dirname "$0")/beside")\n',
    "job.py": "import os\nprint('TEXT', open(os.path.dirname(__file__) + '/beside').read())\n",
    "job.pl": '#!/usr/bin/perl\nuse FindBin;\nprint "TEXT ",`cat "$FindBin::Bin/beside"`,"\\n";\n',
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_edit_after_the_submit_changes_nothing(shared, sh, here, name):
    lay_out(here, {f"sub/{name}": SCRIPTS[name].replace("TEXT", "first"), "sub/beside": "found"})
    gate = shell(shared.client, "until [ -e go ]; do sleep 0.05; done")
    job = int(sh(f"volery submit --after {gate} sub/{name}").stdout)

    lay_out(here, {f"sub/{name}": SCRIPTS[name].replace("TEXT", "edited"), "go": ""})

    assert shared.output(complete(shared.client, job)) == b"first found\n"
    assert sorted(os.listdir(here / "sub")) == ["beside", name]


def test_an_edit_while_a_shell_script_runs_changes_nothing(sh, here):
    padding = "# far more than a shell reads at once\n" * 1000
    lay_out(here, {"job.sh": f"#!/bin/bash\nyes exit 9 | head -n 9999 > $0\n{padding}echo end\n"})

    assert sh("volery run job.sh").stdout == "end\n"


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize(
    "flags",
    ['"$PWD"/../tools/', "../tools/", "--cwd / ../tools/", "--send ../tools ../tools/"],
    ids=["absolute", "above", "cwd", "sent"],
)
@pytest.mark.slow
def test_a_script_outside_the_start_folder_finds_its_neighbours(sh, here, name, flags):
    saved = b"\xef\xbb\xbf" + SCRIPTS[name].replace("\n", "\r\n").encode()
    files = {name: saved, "beside": b"found"}
    tools = lay_out(here.parent / "tools", files)

    done = sh(f"volery run {flags}{name}")

    assert (done.stdout, done.stderr, tree(tools)) == ("TEXT found\n", "", files)


def test_a_script_that_is_not_among_the_sent_files_is_put_there(sh, here):
    lay_out(here, {"src/main.py": "import helper; print(helper.X)", "src/helper.py": "X = 1"})

    done = sh("volery run --send src/helper.py src/main.py")

    assert (done.stdout, done.stderr) == ("1\n", "")


def test_a_script_whose_folder_the_node_lacks_writes_to_the_results(shared, here):
    script = 'cd "$(dirname "$0")"; echo > made'
    job = shared.client.submit(script=script, script_path="bin/job.sh", submit_dir="/on/a/laptop")

    shared.client.fetch(complete(shared.client, job), "out")

    assert tree(here / "out") == {"bin/made": b"\n"}


def test_another_schedulers_directives_are_named_as_ignored(sh, here):
    lay_out(here, {"job.sh": "#!/bin/sh\n#SBATCH --array=1-3\n##SBATCH -p off\necho once\n"})

    done = sh("volery run job.sh")

    assert done.stdout == "once\n"
    assert done.stderr.endswith("ignored, so give their options as flags: #SBATCH --array=1-3\n")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize("path", ['"$PWD"/job', "../my\\ project/job", "--cwd . job"])
@pytest.mark.parametrize(
    "text",
    [
        '#!/bin/sh\ntouch "$0.out"',
        '#!/bin/bash\ntouch "${BASH_SOURCE[0]}.out"',
        '#!/usr/bin/perl\nopen F, ">$0.out";',
    ],
    ids=["sh", "bash", "perl"],
)
@pytest.mark.slow
def test_a_script_knows_its_own_name(sh, here, path, text):
    lay_out(here, {"job": text})

    assert sh(f"volery run {path}").returncode == 0
    assert sorted(os.listdir(here)) == ["job", "job.out"]
