"""The bridge between two network namespaces, joined by a veth pair."""

import itertools
import json
import subprocess
import threading

import numpy as np
import pytest
from bridges import PATIENCE_S, Bridges, assert_a_frame_crosses
from support.arrays import assert_same, pattern
from support.peers import in_thread, write_next
from support.processes import eventually

import framelane as fl
from framelane.bridge.key import make_key_file

pytestmark = [pytest.mark.slow, pytest.mark.root]

ADDRESSES = ("192.0.2.1", "192.0.2.2")
ENDPOINT = f"tcp/{ADDRESSES[0]}:7447"


def run_in(machine, command):
    return subprocess.check_output([*machine, *command.split()], text=True, timeout=PATIENCE_S)


@pytest.fixture
def machines():
    """A command prefix for each namespace. They have no names, so they cannot be left behind."""
    keeper = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(keeper, **pipes) as first, subprocess.Popen(keeper, **pipes) as second:
        assert first.stdout.readline() == second.stdout.readline() == b"\n"
        machines = [("nsenter", "--net", "--target", str(p.pid)) for p in (first, second)]
        run_in(machines[0], f"ip link add wire type veth peer name wire netns {second.pid}")
        for machine, address in zip(machines, ADDRESSES, strict=True):
            run_in(machine, f"ip address add {address}/24 dev wire")
            run_in(machine, "ip link set wire up")
        yield machines


@pytest.fixture
def bridges(machines, tmp_path):
    make_key_file(key := tmp_path / "bridge.key")
    with Bridges(ENDPOINT, machines, ("--key", key)) as bridges:
        yield bridges


def test_the_network_is_refused_without_a_key_unless_insecure(machines):
    with Bridges(ENDPOINT, machines) as bridges:
        for bridge in (bridges.exporter(), bridges.importer()):
            status, errors = bridge.outcome()
            (line,) = errors.splitlines()
            assert (status, "--key" in line) == (1, True)
        bridges.exporter("--insecure")
        bridges.importer("--insecure")
        assert_a_frame_crosses(*bridges.ends())


@pytest.mark.parametrize(
    "settings", [{}, {"mode": "router"}, {"listen": {"endpoints": {"router": [ENDPOINT]}}}]
)
def test_a_configuration_brings_no_default_listener_or_scouting(machines, tmp_path, settings):
    config = tmp_path / "zenoh.json5"
    config.write_text(json.dumps(settings))
    with Bridges(ENDPOINT) as bridges:
        exporter = bridges.start("export", "cam", "--config", config, wrapper=machines[0])
        exporter.await_output("Exporting")
        assert run_in(machines[0], "ss -Hantu") == ""


@pytest.mark.parametrize(
    ("listen", "connect"), [("0.0.0.0", "camera.test"), ("[::]", ADDRESSES[0])]
)
def test_a_key_works_with_any_name_or_address(bridges, machines, tmp_path, listen, connect):
    hosts = tmp_path / "hosts"
    hosts.write_text(f"{ADDRESSES[0]} camera.test\n")
    with_hosts = (
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount --bind "$0" /etc/hosts && exec "$@"',
        hosts,
    )
    bridges.start("export", "cam", "--listen", f"tcp/{listen}:7447", wrapper=machines[0])
    options = ("far", "--name", "cam", "--connect", f"tcp/{connect}:7447")
    bridges.start("import", *options, wrapper=(*machines[1], *with_hosts))
    assert_a_frame_crosses(*bridges.ends())


def test_every_frame_arrives_and_only_the_named_endpoint_is_open(bridges, machines):
    bridges.exporter()
    bridges.importer()
    writer, reader = bridges.ends()
    shapes = [(480, 640, 3), (5,), (64, 64), (1 << 18,), (1,)] * 100

    def write_all():
        with writer:
            for seq, shape in enumerate(shapes, start=1):
                writer.write(pattern(seq, shape), meta=seq, timeout=PATIENCE_S)

    written = in_thread(write_all)
    for seq, shape in enumerate(shapes, start=1):
        frame = reader.read(PATIENCE_S)
        assert (frame.seq, frame.meta, frame.dropped) == (seq, seq, 0)
        assert_same(frame.array, pattern(seq, shape))
    written.result(PATIENCE_S)
    with pytest.raises(fl.EndOfStream):
        reader.read(PATIENCE_S)

    sockets = [run_in(machine, "ss -Hlntu").splitlines() for machine in machines]
    assert [[line.split()[4] for line in lines] for lines in sockets] == [["192.0.2.1:7447"], []]


@pytest.mark.parametrize("side", ["exporter", "importer"])
def test_the_stream_resumes_after_a_kill_and_the_gap_shows(bridges, side):
    running = {"exporter": bridges.exporter(), "importer": bridges.importer()}
    writer, reader = bridges.ends(reconnect=True)
    enough = threading.Event()

    def keep_writing():
        for seq in itertools.count(1):
            writer.wait_for_readers(timeout=PATIENCE_S)
            writer.write(np.full(200_000, seq, np.uint32), meta=seq, timeout=PATIENCE_S)
            if enough.is_set():
                return

    written = in_thread(keep_writing)
    epochs = {}
    while len(epochs) < 2 or len(list(epochs.values())[-1]) < 20:
        frame = reader.read(PATIENCE_S)
        assert (frame.array == frame.meta).all()
        epochs.setdefault(frame.epoch, []).append(frame.meta)
        if reader.stats().received == 20:
            running[side].kill()
            getattr(bridges, side)()
    enough.set()
    reader.close()
    written.result(PATIENCE_S)

    before, after = epochs.values()
    assert before == list(range(1, len(before) + 1))
    assert after == list(range(after[0], after[0] + len(after)))
    assert after[0] > before[-1]


def test_a_cut_cable_frees_the_source_and_tells_the_readers(bridges, machines, tmp_path):
    config = tmp_path / "impatient.json5"
    config.write_text(json.dumps({"transport": {"link": {"tx": {"lease": 2000}}}}))
    bridges.exporter("--config", config)
    bridges.importer("--config", config)
    writer, reader = bridges.ends()
    assert_a_frame_crosses(writer, reader)

    run_in(machines[1], "ip link set wire down")
    for _ in range(200):  # More than the bridge can hold.
        write_next(writer, timeout=PATIENCE_S)
    eventually(lambda: not writer.stats().readers)
    with pytest.raises(fl.PeerDied):
        reader.read(PATIENCE_S)

    run_in(machines[1], "ip link set wire up")
    with fl.Reader("far") as reader:
        writer.wait_for_readers(timeout=PATIENCE_S)
        writer.write(b"again")
        assert reader.read(PATIENCE_S).array.tobytes() == b"again"
