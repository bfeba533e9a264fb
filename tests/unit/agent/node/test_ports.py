import socket

import pytest

from volery_services.agent.node import ports
from volery_services.agent.node.ports import PortReservations


@pytest.mark.parametrize("ephemeral", [range(32_768, 61_000), range(10_000, 65_536)])
def test_no_candidate_is_one_that_the_kernel_gives_away(ephemeral):
    found = set(ports.candidates(ephemeral))

    assert len(found) > 4_000
    assert found.isdisjoint(ephemeral)


def test_a_port_is_passed_over_while_it_is_claimed_or_in_use(monkeypatch):
    with PortReservations() as reserve:
        first, second = reserve.pick("127.0.0.1"), reserve.pick("127.0.0.1")
    monkeypatch.setattr(ports, "_in_rotation", lambda: iter([first, second]))

    with (
        socket.create_server(("127.0.0.1", first)),
        PortReservations() as one,
        PortReservations() as other,
    ):
        assert one.pick("127.0.0.1") == second
        with pytest.raises(OSError, match="no port is free"):
            other.pick("127.0.0.1")
        one.close()
        assert other.pick("127.0.0.1") == second
