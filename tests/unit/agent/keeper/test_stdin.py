import os

from tests.support.waiting import eventually
from volery_services.agent.keeper.stdin import Stdin


def test_a_chunk_that_an_agent_repeats_is_fed_once(tmp_path):
    (file := tmp_path / "input").write_bytes(b"once")
    stdin = Stdin(str(file), now=0)
    stdin.accept(0, "open", now=0)
    assert os.read(stdin.read_end, 100) == b"once"
    eventually(lambda: stdin.tick(now=1) or stdin.wanted == 4)

    stdin.accept(0, "open", now=1)
    file.write_bytes(b"")
    stdin.accept(4, "ended", now=1)

    assert os.read(stdin.read_end, 100) == b""
    stdin.close()
