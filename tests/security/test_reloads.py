"""A reload of nats-server 2.9 can leave it dropping every answer to users and nodes."""

import asyncio
import contextlib
import signal
from functools import partial

import pytest

from tests.security.commands import volery
from tests.security.servers import is_old_server, own_server
from volery import VoleryError, subjects
from volery.bus import Bus
from volery.home import SERVICE_CREDENTIAL, Credential
from volery_services.bus.mender import drops_answers

MENDING = "the bus drops answers since its last reload, so it reloads again"
TRIES = 60
# Each one makes a reload last longer.
MORE_ACCOUNTS = "".join(f"A{number} {{}}\n" for number in range(1000))


async def reload_amid_requests(server, user):
    async with await Bus.connect(user) as outside:
        server.send_signal(signal.SIGHUP)
        for _ in range(300):
            with contextlib.suppress(VoleryError):
                await outside.exchange(subjects.api(user.user, "status"), b"", 0.001)


async def test_the_follower_reloads_a_server_again_that_drops_answers(cluster):
    if not is_old_server():
        pytest.skip("only nats-server 2.9 has this fault")
    accounts, user = cluster.folder / "volery.conf", cluster.credential
    volery(cluster.home, "follower", "--accounts", accounts, "--once")
    config = f"""
        jetstream {{ store_dir: "{cluster.folder}/store" }}
        accounts {{
          include volery.conf
          {MORE_ACCOUNTS}
        }}"""
    with own_server(cluster.folder, cluster.port, config) as server:
        async with (
            await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as bus,
            bus.subscribed(subjects.api("*", "status"), partial(bus.reply, message=b"")),
            asyncio.timeout(180),
        ):
            for _ in range(TRIES):
                await reload_amid_requests(server, user)
                if await drops_answers(bus, user):
                    break
            else:
                pytest.skip("no request met the moment of a reload that does the harm")

            # The follower's reload at its start does nothing, so only a later one can mend it.
            reload = f"mkdir {cluster.folder}/started 2>/dev/null || kill -HUP {server.pid}"
            cluster.start("follower", "follower", "--accounts", accounts, "--reload", reload)
            await asyncio.to_thread(cluster["follower"].wait_for_log, MENDING)

            while await drops_answers(bus, user):
                pass
