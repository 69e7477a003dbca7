"""Key files, and what a bridge refuses to open. Sessions here stay on loopback."""

import datetime
import json
import os
import secrets
import stat
import time
from pathlib import Path

import pytest
import zenoh
from bridges import PATIENCE_S, Bridges, assert_a_frame_crosses, free_endpoint, run
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from support.processes import eventually

import framelane as fl
from framelane.bridge import wire
from framelane.bridge.key import Key, make_key_file
from framelane.bridge.session import configure, open_session

pytestmark = pytest.mark.slow

FAR = "192.0.2.1:7447"


@pytest.fixture
def key_file(tmp_path):
    make_key_file(path := tmp_path / "bridge.key")
    return path


@pytest.fixture
def settings_file(tmp_path):
    def write(**settings):
        path = tmp_path / f"{secrets.token_hex(4)}.json5"
        path.write_text(json.dumps(settings))
        return path

    return write


@pytest.fixture
def bridges():
    with Bridges(free_endpoint()) as bridges:
        yield bridges


def tls_section(**settings):
    return {"link": {"tls": settings}}


def tls_of(key_file, certificate=None, **settings):
    files = {"root_ca_certificate": str(key_file)}
    for role in ("listen", "connect"):
        files[f"{role}_private_key"] = str(key_file)
        files[f"{role}_certificate"] = str(certificate or key_file)
    return tls_section(**files, **{"enable_mtls": True, **settings})


def certify(key_file, name):
    """A certificate under another name that TLS accepts, as it does one from a public authority."""
    private = serialization.load_pem_private_key(key_file.read_bytes(), None)
    issuer = x509.load_pem_x509_certificate(key_file.read_bytes()).subject
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    period = datetime.datetime(2000, 1, 1), datetime.datetime(2999, 1, 1)
    builder = x509.CertificateBuilder(issuer, subject, private.public_key(), 1, *period)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), False)
    path = key_file.with_name(f"{name}.pem")
    path.write_bytes(
        builder.sign(private, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    )
    return path


def test_a_key_file_is_private_and_replaces_nothing(tmp_path):
    path, link = tmp_path / "cam.key", tmp_path / "link"
    assert run("keygen", path, umask=0).returncode == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    content = path.read_bytes()
    link.symlink_to(tmp_path / "elsewhere")
    for taken in (path, link):
        result = run("keygen", taken)
        assert (result.returncode, "exists" in result.stderr) == (1, True)
    assert path.read_bytes() == content
    assert sorted(tmp_path.iterdir()) == [path, link]


def test_what_is_not_a_key_file_is_refused(key_file, tmp_path):
    make_key_file(other := tmp_path / "other.key")
    private, start, certificate = key_file.read_text().partition("-----BEGIN CERTIFICATE")
    contents = [
        "",
        private,
        start + certificate,
        private + start + other.read_text().partition(start)[2],
        private + certify(key_file, "web.example").read_text(),
    ]
    for content in contents:
        other.write_text(content)
        with pytest.raises(fl.Error, match=r"not a key file.*keygen"):
            Key(other)


@pytest.mark.parametrize(
    "endpoint",
    [
        *(f"{protocol}/{FAR}" for protocol in ("tcp", "udp", "ws", "tls", "quic")),
        *(f"tcp/{host}:7447" for host in ("0.0.0.0", "[::]", "[2001:db8::1]", "0", "a.example")),
        "tcp/127.0.0.1.example:7447",
        "tcp/localhost.example:7447",
        "tcp/[::ffff:192.0.2.1]:7447",
        f"tcp/{FAR}#enable_mtls=true;bind=127.0.0.1:1",
        "udp/224.0.0.224:7447",
        "vsock/3:7447",
        "serial//dev/ttyUSB0#baudrate=9600",
    ],
)
def test_an_endpoint_beyond_loopback_is_refused_wherever_it_is_given(endpoint, settings_file):
    ways = [
        (["tcp/127.0.0.1:1", endpoint], [], None),
        ([], [endpoint], None),
        ([], [], settings_file(listen={"endpoints": [endpoint]})),
        ([], [], settings_file(mode="router", listen={"endpoints": {"router": [endpoint]}})),
        ([], [], settings_file(connect={"endpoints": {"peer": [endpoint]}})),
        (
            [],
            [],
            settings_file(connect={"endpoints": [{"strategy": "allOf", "locators": [endpoint]}]}),
        ),
    ]
    for way in ways:
        with pytest.raises(fl.Error, match=r"keygen.*--key.*--insecure"):
            configure(*way)
        assert endpoint.partition("#")[0] in str(configure(*way, insecure=True))


@pytest.mark.parametrize(
    "endpoint",
    ["tcp/127.8.0.1:1", "tcp/[::1]:1", "ws/localhost:1", "udp/127.0.0.1:1", "unixsock-stream//a/b"],
)
def test_an_endpoint_on_this_machine_needs_no_key(endpoint):
    assert json.loads(configure([endpoint], [], None).get_json("listen/endpoints")) == [endpoint]


@pytest.mark.parametrize(
    "settings",
    [
        {"scouting": {"multicast": {"enabled": True}}},
        {"scouting": {"gossip": {"enabled": True}}},
        {"plugins_loading": {"enabled": True}},
    ],
)
def test_scouting_and_plugins_need_insecure(settings, settings_file, key_file):
    for key in (None, Key(key_file)):
        with pytest.raises(fl.Error, match=f"{next(iter(settings))}.*--insecure"):
            configure([], [], settings_file(**settings), key)


def test_tls_in_a_configuration_counts_only_if_it_checks_the_peer(settings_file):
    mutual = settings_file(transport=tls_section(enable_mtls=True))
    nameless = settings_file(transport=tls_section(enable_mtls=True, verify_name_on_connect=False))
    configure([f"tls/{FAR}"], [f"quic/{FAR}"], mutual)
    configure([f"tls/{FAR}"], [], nameless)
    for way in [
        ([f"tls/{FAR}", f"tcp/{FAR}"], [], mutual),
        ([f"tls/{FAR}#enable_mtls=false"], [], mutual),
        ([], [f"tls/{FAR}#so_sndbuf=1;verify_name_on_connect=false"], mutual),
        ([], [f"tls/{FAR}"], nameless),
    ]:
        with pytest.raises(fl.Error, match="needs authentication"):
            configure(*way)


def test_nothing_weakens_a_key(key_file, settings_file):
    for listen, file, words in [
        ([f"ws/{FAR}"], None, "cannot protect ws/"),
        (["unixsock-stream//a/b"], None, "cannot protect"),
        ([f"tcp/{FAR}#enable_mtls=false"], None, "TLS options"),
        ([f"tls/{FAR}#root_ca_certificate_file=other.pem"], None, "TLS options"),
        ([], settings_file(transport=tls_section(enable_mtls=False)), "transport/link/tls"),
        ([], settings_file(access_control={"default_permission": "allow"}), "access_control"),
    ]:
        with pytest.raises(fl.Error, match=words):
            configure(listen, [], file, Key(key_file))


@pytest.mark.parametrize("protocol", ["tcp", "tls", "udp", "quic"])
def test_frames_cross_with_a_key_that_shows_nowhere(protocol, key_file, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    copy = tmp_path / "a;b=c#.key"
    copy.write_bytes(key_file.read_bytes())
    with Bridges(free_endpoint(protocol)) as bridges:
        bridges.exporter("--key", key_file)
        bridges.importer("--key", copy)
        assert_a_frame_crosses(*bridges.ends())
        for bridge in bridges.started:
            shown = Path(f"/proc/{bridge.process.pid}/cmdline").read_text()
            bridge.kill()
            shown += bridge.output() + bridge.outcome()[1]
            assert key_file.read_text().splitlines()[2] not in shown
    assert os.listdir(scratch) == []


@pytest.mark.parametrize("listener", ["export", "import"])
@pytest.mark.parametrize(
    ("listening", "connecting", "words"),
    [
        ("ours", None, "needs a key"),
        ("ours", "other", "has another key"),
        (None, "ours", "same --key"),
    ],
)
def test_keys_that_differ_pass_no_frame_and_are_named(
    bridges, key_file, tmp_path, listener, listening, connecting, words
):
    make_key_file(other := tmp_path / "other.key")
    keys = {None: [], "ours": ["--key", key_file], "other": ["--key", other]}
    commands = {"export": ["export", "cam"], "import": ["import", "far", "--name", "cam"]}
    first = bridges.start(*commands.pop(listener), "--listen", bridges.endpoint, *keys[listening])
    (command,) = commands.values()
    second = bridges.start(*command, "--connect", bridges.endpoint, *keys[connecting])
    with fl.Writer("cam") as writer, fl.Reader("far") as reader:
        second.await_output(words)
        assert not writer.stats().readers
        writer.write(b"secret")
        with pytest.raises(fl.Timeout):
            reader.read(0.2)
    second.kill()
    bridges.start(*command, "--connect", bridges.endpoint, *keys[listening])
    assert_a_frame_crosses(*bridges.ends())
    assert first.process.poll() is None


@pytest.mark.parametrize("protocol", ["tls", "quic"])
@pytest.mark.parametrize("ours", ["--key", "--config"])
def test_a_peer_without_a_certificate_gets_no_answer(protocol, ours, key_file, settings_file):
    """Unlike a bridge with another key, it trusts the listener, so the listener has to refuse."""
    file = key_file if ours == "--key" else settings_file(transport=tls_of(key_file))
    trusting = {"root_ca_certificate": str(key_file), "verify_name_on_connect": False}
    with Bridges(free_endpoint(protocol)) as bridges:
        bridges.exporter(ours, file).await_output("Exporting")
        key, endpoints = Key(key_file), [bridges.endpoint]
        stranger = configure([], endpoints, settings_file(transport=tls_section(**trusting)))
        with (
            open_session(stranger) as theirs,
            open_session(configure([], endpoints, None, key)) as good,
        ):
            eventually(lambda: list(good.get(wire.frames_key("cam"))), PATIENCE_S)
            assert list(theirs.get(wire.frames_key("cam"))) == []
            assert theirs.info.links() == []


@pytest.mark.parametrize("protocol", ["tls", "quic"])
@pytest.mark.parametrize("side", ["export", "import"])
def test_a_listener_with_a_web_sites_certificate_gets_and_gives_nothing(
    protocol, side, key_file, settings_file
):
    file = settings_file(transport=tls_of(key_file, certify(key_file, "web.example")))
    frames = wire.frames_key("cam")
    with Bridges(free_endpoint(protocol)) as bridges:
        config = configure([bridges.endpoint], [], file)
        with open_session(config) as listener, listener.declare_queryable(frames) as pulls:
            bridges.start(side, "cam", "--connect", bridges.endpoint, "--key", key_file)
            with fl.Reader("cam", wait=False):
                eventually(listener.info.links, PATIENCE_S)
                time.sleep(1.5)
                assert pulls.try_recv() is None
                with listener.declare_querier(
                    frames, allowed_destination=zenoh.Locality.REMOTE
                ) as querier:
                    assert list(querier.get()) == []


def test_a_key_file_serves_a_router_too(bridges, key_file, settings_file):
    router = settings_file(mode="router", transport=tls_of(key_file))
    client = settings_file(mode="client", connect={"endpoints": [bridges.endpoint]})
    with open_session(configure([bridges.endpoint.replace("tcp", "tls")], [], router)):
        refused = run("export", "cam", "--config", client)
        assert (refused.returncode, "needs a key" in refused.stdout) == (1, True)
        bridges.start("export", "cam", "--config", client, "--key", key_file)
        bridges.start("import", "far", "--name", "cam", "--config", client, "--key", key_file)
        assert_a_frame_crosses(*bridges.ends())
