import zlib

import pytest

from volery import limits
from volery.errors import VoleryError
from volery.messages.protocol import RankReport, StatusReport
from volery.wire import decode, deflate, encode, inflate


@pytest.mark.parametrize("ranks", [0, 500])
def test_a_long_report_shrinks_and_a_short_one_stays_json(ranks):
    listed = [
        RankReport(key=f"{number * 0x9E3779B97F4A7C15 % 2**64:016x}.0") for number in range(ranks)
    ]
    plain = encode(report := StatusReport(epoch=1, number=1, version=1, ranks=listed))

    assert decode(StatusReport, inflate(deflate(plain))) == report
    assert len(deflate(plain)) < len(plain) / 5 if ranks else deflate(plain) == plain


def test_garbage_is_refused_and_a_bomb_is_cut_off():
    with pytest.raises(VoleryError, match="neither JSON nor compressed"):
        inflate(b"xyz")

    assert len(inflate(zlib.compress(bytes(20 << 20)))) == limits.INFLATED_BYTES
