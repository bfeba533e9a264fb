import asyncio

import pytest

from volery.errors import VoleryError
from volery.transport import pieces
from volery.transport.pieces import ReplyPiece, RequestPiece
from volery_services.store.pieces import PieceServer

REQUEST = bytes(range(100))


class Reverser:
    """A handler behind a piece server. It fails with each of `errors` first."""

    def __init__(self, *errors, max_bytes=10**6):
        self.requests, self._errors = [], list(errors)
        self.answer = PieceServer(max_bytes).around(self._reverse)

    async def _reverse(self, _subject, request):
        self.requests.append(request)
        await asyncio.sleep(0)
        if self._errors:
            raise VoleryError(self._errors.pop(0), "not now")
        return request[::-1]

    async def send(self, start, end, reply_from=0, reply_limit=1000, name=b"a", user="alice"):
        piece = RequestPiece(name * 12, 100, start, reply_from, reply_limit, REQUEST[start:end])
        return ReplyPiece.decode(await self.answer(f"volery.api.{user}.put", piece.encode()))


async def test_a_plain_request_passes_through():
    assert await Reverser().answer("volery.api.alice.put", b"{}") == b"}{"


async def test_pieces_may_overlap_and_one_after_a_gap_is_ignored():
    store = Reverser()

    spans = [(0, 30), (60, 100), (20, 60), (0, 10)]
    assert [(await store.send(*span)).received for span in spans] == [30, 30, 60, 60]
    assert (await store.send(60, 100)).data == REQUEST[::-1]


async def test_a_repeated_piece_gets_the_same_reply_and_the_handler_runs_once():
    store = Reverser()
    await store.send(0, 50)

    answers = [*await asyncio.gather(store.send(50, 100), store.send(50, 50))]
    answers.append(await store.send(50, 50))

    assert [answer.data for answer in answers] == [REQUEST[::-1]] * 3
    assert store.requests == [REQUEST]


async def test_a_request_that_fails_for_now_need_not_be_sent_again():
    store = Reverser("unavailable")
    await store.send(0, 50)
    with pytest.raises(VoleryError, match="not now"):
        await store.send(50, 100)

    assert (await store.send(50, 50)).data == REQUEST[::-1]


async def test_a_reply_is_read_in_ranges_and_only_by_its_sender():
    store = Reverser()
    first = await store.send(0, 100, reply_limit=40)

    assert (await store.send(0, 0, reply_from=40, user="bob")).size == -1
    assert bytes(first.data) + (await store.send(0, 0, reply_from=40)).data == REQUEST[::-1]
    assert len(store.requests) == 1


async def test_a_sender_holds_only_its_share_until_its_messages_end():
    store = Reverser(max_bytes=4000)
    await store.send(0, 50)

    with pytest.raises(VoleryError) as refusal:
        await store.send(0, 50, name=b"b")
    assert refusal.value.code == "rate_limited"
    await store.send(50, 100)
    assert (await store.send(0, 50, name=b"b")).received == 50
    assert (await store.send(0, 50, user="bob")).received == 50


@pytest.mark.parametrize(
    "frame",
    [
        pieces.MARK,
        RequestPiece(bytes(12), 2, 0, 0, 0, b"three").encode(),
        RequestPiece(bytes(12), 1 << 30, 0, 0, 0, b"x").encode(),
    ],
)
async def test_a_malformed_piece_is_refused(frame):
    with pytest.raises(VoleryError, match="neither JSON nor a piece"):
        await Reverser().answer("volery.api.alice.put", frame)
