"""`volery restore` with input that it cannot use, and with `--check`."""

import subprocess

from tests.support.cluster import VOLERY
from tests.support.confinement import small_disk
from tests.unit.backup.samples import ENTRIES, STATE, packed, stream
from volery_services.backup.archive import ArchiveEntry, Tag


def test_a_piped_backup_that_has_no_room_for_its_copy_says_where(cluster):
    large = [stream("VOLERY_OUTPUT"), *[ArchiveEntry(Tag.OUTPUT, bytes(1 << 20))] * 3, STATE]
    with small_disk(cluster.folder / "small", "1m") as disk:
        command, env = [*VOLERY, "restore", "-"], cluster.env | {"TMPDIR": str(disk)}
        done = subprocess.run(command, input=packed(large), env=env, capture_output=True)

    assert done.returncode == 1
    assert f"standard input: no room for a copy in {disk}; set TMPDIR" in done.stderr.decode()


def test_the_command_refuses_an_endless_file_and_checks_a_backup_with_no_cluster(cluster):
    refusal = cluster.cli("restore", "/dev/zero")
    check = [*VOLERY, "restore", "--check", "-"]
    done = subprocess.run(check, input=packed(ENTRIES), env=cluster.env, capture_output=True)

    assert refusal.returncode == 1
    assert refusal.stderr == b"volery: /dev/zero: it is not a Volery backup\n"
    assert (done.returncode, b"the backup is whole" in done.stderr) == (0, True)
