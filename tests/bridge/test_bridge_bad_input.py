"""Each command against a stand-in for the other, which sends what a bridge never would."""

import json
import re
import secrets

import msgspec
import pytest
import zenoh
from bridges import PATIENCE_S, Bridges, assert_a_frame_crosses, free_endpoint
from support.peers import in_thread
from support.processes import eventually

import framelane as fl
from framelane.bridge import wire
from framelane.bridge.importer import Importer
from framelane.bridge.session import configure, open_session
from framelane.lane.address import lane_folder

KEY = wire.frames_key("cam")


def head(shape=(4,), dtype="uint8", *, number=1, meta=None, dropped=0, outline=None, count=1):
    layout = msgspec.msgpack.encode([(outline and "a", dtype, shape)])
    heads = [wire.Head(layout, meta, 0, dropped, False, outline)] * count
    return wire.encode(wire.Frames(number, heads))


class Enough(Exception):
    """Ends an importer that would go on."""


def stop_at_a_break(line):
    if "broke" in line:
        raise Enough(line)


@pytest.mark.parametrize(
    ("pieces", "error", "words"),
    [
        ([(None, b"")], fl.ProtocolError, "not a framelane bridge"),
        ([(b"framelane\x09", b"")], fl.ProtocolError, "versions 3 and 9"),
        ([(head()[:-3], b"1234")], fl.ProtocolError, "malformed"),
        ([(wire.encode(wire.More(1)), b"1234")], fl.ProtocolError, "out of turn"),
        ([(head(dtype="object"), b"1234")], fl.ProtocolError, "malformed layout"),
        ([(head((-4,)), b"1234")], fl.ProtocolError, "malformed layout"),
        ([(head((1 << 50,)), b"1234")], fl.LimitExceeded, "bytes"),
        ([(head(), b"12345")], fl.ProtocolError, "more bytes"),
        ([(head((0,)), b"1")], fl.ProtocolError, "more bytes"),
        ([(head(), b"12"), (head(number=2), b"34")], fl.ProtocolError, "fewer bytes"),
        ([(head(meta=b"\xc1"), b"1234")], fl.ProtocolError, "malformed meta"),
        ([(head(outline=b"\x80"), b"1234")], fl.ProtocolError, "malformed value"),
        ([(head(outline=b"\x91" * 100_000), b"1234")], fl.ProtocolError, "malformed value"),
        ([(head(count=0), b"")], fl.ProtocolError, "malformed"),
        ([(head((0,), count=wire.PIECE_FRAMES + 1), b"")], fl.ProtocolError, "malformed"),
        ([(head(dropped=1), b"1234")], fl.ProtocolError, "skipped"),
        ([(head(number=2), b"1234")], Enough, "lost"),
        ([(head(), b"12")], Enough, "gone"),
    ],
)
def test_an_importer_publishes_nothing_of_a_bad_frame(pieces, error, words):
    answers = {0: [(wire.encode(wire.Hello(0, 0)), b"")], 1: pieces}

    def answer(query):
        with query:
            for message, chunk in answers.get(wire.decode_pull(query.payload).number, []):
                query.reply(KEY, chunk, attachment=message)

    with open_session(configure([], [], None)) as session:
        session.declare_queryable(KEY, answer)  # Until the session closes.
        importing = in_thread(
            Importer(session, {"cam": "far"}, [], "lossless", None, stop_at_a_break).run
        )
        with fl.Reader("far") as reader, pytest.raises(fl.PeerDied):
            reader.read(PATIENCE_S)
        with pytest.raises(error, match=words):
            importing.result(PATIENCE_S)


def test_a_peer_can_neither_choose_other_addresses_nor_end_other_lanes(tmp_path):
    def answer_badly(query):
        with query:
            query.reply(wire.frames_key("bad"), b"", attachment=b"nonsense")

    place = tmp_path / "place"
    place.mkdir()
    names = [f"{place}/a", "../a", "./a", f"ivshmem:{place}/a", "fmvk:auto", ":a", "a\n", "other"]
    keys = [wire.offer_key(name, "1") for name in names]
    keys += [f"framelane/{text}/offers/1" for text in ("%61", "a%FF", "e%CC%81a", "*")]
    with Bridges(free_endpoint()) as bridges:
        importer = bridges.start("import", "*a*", "--listen", bridges.endpoint)
        with (
            open_session(configure([], [bridges.endpoint], None)) as session,
            session.declare_queryable(wire.frames_key("bad"), answer_badly),
        ):
            keys.append(wire.offer_key("bad", "1"))
            tokens = [session.liveliness().declare_token(key) for key in keys]
            with fl.Reader("bad") as reader, pytest.raises(fl.PeerDied):
                reader.read(PATIENCE_S)
            importer.await_output("bad: Left out")
            tokens.append(session.liveliness().declare_token(wire.offer_key("last", "1")))
            importer.await_output('Found "last"')
            assert re.findall('Found "(.*)"', importer.output()) == ["bad", "last"]
            assert [file.name for file in lane_folder().glob("*.sock")] == ["last.sock"]
            assert list(place.iterdir()) == []


def test_a_peer_cannot_make_lanes_without_limit(monkeypatch):
    def stop_when_full(line):
        lines.append(line)
        if "More than 3" in line:
            raise Enough

    lines = []
    monkeypatch.setattr(wire, "MAX_MATCHED_LANES", 3)
    with open_session(configure([], [], None)) as session:
        keys = [wire.offer_key(f"cam{number}", "1") for number in range(9)]
        _tokens = [session.liveliness().declare_token(key) for key in keys]
        with pytest.raises(Enough):
            in_thread(Importer(session, {}, ["*"], "latest", None, stop_when_full).run).result(30)
    assert sum("Found" in line for line in lines) == 3


def test_an_exporter_outlasts_bad_pulls():
    with Bridges(free_endpoint()) as bridges:
        bridges.exporter().await_output("Exporting")
        with open_session(configure([], [bridges.endpoint], None)) as session:

            def ask(payload):
                replies = list(session.get("*/cam/frames", payload=payload, timeout=PATIENCE_S))
                assert all(str(reply.ok.key_expr) == KEY for reply in replies)
                return [wire.decode_piece(reply.ok.attachment) for reply in replies]

            def pull(number):
                return ask(wire.encode(wire.Pull(stream, number, "lossless")))

            stream = secrets.token_hex(8)
            assert "not a framelane bridge" in eventually(lambda: ask(None))[0].reason
            assert "versions 3 and 9" in ask(b"framelane\x09")[0].reason
            assert "malformed" in ask(wire.encode(wire.Pull("*", 0, "latest")))[0].reason
            assert "malformed" in pull(-1)[0].reason
            assert pull(0) == []  # Without a token, its death would go unnoticed.
            with session.liveliness().declare_token(wire.stream_key("cam", stream)):
                assert isinstance(eventually(lambda: pull(0))[0], wire.Hello)
                assert pull(2) == pull(1) == []
        bridges.importer()
        assert_a_frame_crosses(*bridges.ends())


@pytest.mark.parametrize("name", ["*", "**", "$*", "a/b", "@admin", "a?b#c", "front door", "é"])
def test_a_name_is_only_text_in_a_key(name):
    key = zenoh.KeyExpr(wire.frames_key(name))
    assert zenoh.KeyExpr("framelane/*/frames").includes(key)
    assert not key.intersects(zenoh.KeyExpr(KEY))


def test_a_configuration_file_opens_only_what_it_names(tmp_path):
    file = tmp_path / "zenoh.json5"
    file.write_text("{mode: 'router', scouting: {gossip: {enabled: true}}}")
    config = configure([], [], file, insecure=True)
    keys = ["scouting/gossip/enabled", "scouting/multicast/enabled", "listen/endpoints"]
    assert [json.loads(config.get_json(key)) for key in keys] == [True, False, []]
    assert config.get_json("transport/shared_memory/enabled") == "false"
