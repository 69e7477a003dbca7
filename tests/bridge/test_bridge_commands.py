"""The commands' help, errors, signals and configuration files, on loopback."""

import json
import signal
import subprocess
import sys

import pytest
from bridges import (
    PATIENCE_S,
    Bridges,
    assert_a_frame_crosses,
    free_endpoint,
    run,
    write_until_blocked,
)
from support.peers import SHAPE

import framelane as fl
from framelane.bridge.session import configure, open_session

pytestmark = pytest.mark.slow

WITHOUT_ZENOH = "import sys; sys.modules['zenoh'] = None; from framelane.cli import main; main()"


def test_without_zenoh_there_is_help_and_the_install_command():
    program = (sys.executable, "-c", WITHOUT_ZENOH, "bridge")
    for command in ("export", "import"):
        text = run(command, "--help", program=program).stdout
        assert f"framelane bridge {command} cam" in text.partition("Example")[2]
    result = run("export", "cam", "--listen", free_endpoint(), program=program)
    assert result.returncode == 1
    assert result.stderr.endswith('pip install "framelane[zenoh]"\n')


@pytest.mark.parametrize(
    ("arguments", "status", "named"),
    [
        (["export", "cam"], 2, "--listen"),
        (["export", "a", "b", "--name", "c", "--config", "unused"], 2, "--name"),
        (["import", "a*", "--name", "c", "--config", "unused"], 2, "--name"),
        (["export", "a/b", "--config", "unused"], 2, "LANE"),
        (["import", "cam", "--connect", "\x1b[2J:7447"], 1, r'"\x1b[2J:7447" is not an endpoint'),
        (["import", "cam", "--config", "missing.json5"], 1, "missing.json5"),
        (["import", "cam", "--config", "unused", "--key", "missing.key"], 1, "missing.key"),
        (["import", "cam", "--config", "unused", "--key", "unused", "--insecure"], 2, "not both"),
    ],
)
def test_a_wrong_argument_gets_one_line(arguments, status, named):
    result = run(*arguments)
    assert (result.returncode, result.stdout) == (status, "")
    (line,) = result.stderr.splitlines()
    assert named in line


def test_a_port_or_a_lane_that_is_in_use_gets_one_line():
    with (
        Bridges(free_endpoint()) as bridges,
        open_session(configure([bridges.endpoint], [], None)),
        fl.Writer("far"),
    ):
        for bridge, named in [(bridges.exporter(), "in use"), (bridges.importer(), "far")]:
            status, errors = bridge.outcome()
            (line,) = errors.splitlines()
            assert status == 1
            assert named in line


@pytest.mark.parametrize(
    ("side", "number"), [("exporter", signal.SIGTERM), ("importer", signal.SIGINT)]
)
def test_a_signal_ends_a_blocked_bridge_cleanly_but_is_no_end_of_stream(side, number):
    with Bridges(free_endpoint()) as bridges:
        running = {"exporter": bridges.exporter(), "importer": bridges.importer()}
        writer, reader = bridges.ends()
        write_until_blocked(writer, SHAPE)
        running.pop(side).process.send_signal(number)
        writer.write(b"free again", timeout=PATIENCE_S)
        with pytest.raises(fl.PeerDied):
            [frame.seq for frame in reader]
        for other in running.values():
            other.process.send_signal(number)
        assert [bridge.outcome() for bridge in bridges.started] == [(0, "")] * 2


def test_configuration_files_bring_a_router_and_tls(tmp_path):
    def openssl(name, *options):
        key, certificate = tmp_path / f"{name}.key", tmp_path / f"{name}.pem"
        request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        files = ["-keyout", key, "-out", certificate, "-subj", f"/CN={name}"]
        subprocess.run([*request.split(), *files, *options], check=True, capture_output=True)
        return str(key), str(certificate)

    def config_file(mode, role):
        path = tmp_path / f"{mode}.json5"
        settings = {role: {"endpoints": [endpoint]}, "transport": {"link": {"tls": tls}}}
        path.write_text(json.dumps({"mode": mode, **settings}))
        return path

    authority_key, authority = openssl("authority")
    key, certificate = openssl(
        *("machine", "-CA", authority, "-CAkey", authority_key),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"),
    )
    tls = {"root_ca_certificate": authority, "enable_mtls": True}
    for role in ("listen", "connect"):
        tls |= {f"{role}_private_key": key, f"{role}_certificate": certificate}
    endpoint = free_endpoint("tls")
    with (
        open_session(configure([], [], config_file("router", "listen"))),
        Bridges(endpoint) as bridges,
    ):
        client = config_file("client", "connect")
        bridges.start("export", "cam", "--config", client)
        importer = bridges.start("import", "far", "--name", "cam", "--config", client)
        writer, reader = bridges.ends()
        assert_a_frame_crosses(writer, reader)
        write_until_blocked(writer, SHAPE)
        importer.kill()
        writer.write(b"free again", timeout=PATIENCE_S)
