from types import SimpleNamespace

import pytest

from tests.support.rights import refused
from volery.messages import verbs
from volery.messages.directory_snapshot import DirectorySnapshot, Login
from volery.runtime.request_gate import RequestGate


@pytest.fixture
def gate():
    return RequestGate(SimpleNamespace(credential=SimpleNamespace(admin="first")))


def update(gate, logins=(), **fields):
    gate._on_snapshot(DirectorySnapshot(version="1", logins=list(logins), **fields))


async def test_an_admins_verb_is_refused_to_a_user(gate):
    update(gate, admins={"ada"})

    with refused("denied", "only an admin may do that, and bob is not one"):
        await gate.admit("bob", verbs.DRAIN)
    await gate.admit("bob", verbs.NODES)
    await gate.admit("ada", verbs.DRAIN)
    await gate.admit("first", verbs.DRAIN)


async def test_only_the_first_admin_is_one_before_the_directory_has_arrived(gate):
    await gate.admit("first", verbs.DRAIN)

    with refused("denied", "only an admin"):
        await gate.admit("ada", verbs.DRAIN)


async def test_a_revoked_user_is_refused_every_verb(gate):
    update(gate, [Login(kind="user", name="eve", password_hash=None, changed_at=0)])

    with refused("denied", "eve has been revoked"):
        await gate.admit("eve", verbs.NODES)
