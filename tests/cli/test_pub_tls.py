"""Every way to a TLS server, against servers on loopback with good and bad certificates."""

import base64
import contextlib
import functools
import http.server
import socketserver
import ssl
import subprocess
import threading

import numpy as np
import pytest
from support.clips import decoded, make_clip
from support.commands import refusal, run_here

from framelane.sources.decoding import Settings, VideoError
from framelane.sources.streams import Stream

pytestmark = pytest.mark.slow

LOGIN = "admin:secret"
KEY = bytes(range(16))
BAD = {"self-signed": "not signed by a trusted authority.*--ca-file", "elsewhere": "another host"}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")

    def make(name, *options):
        request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        files = "-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"
        subprocess.run(
            [*request.split(), *files, *options], cwd=folder, check=True, capture_output=True
        )

    signed = "-CA", "authority.pem", "-CAkey", "authority.key"
    here = "-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"
    make("authority")
    make("good", *signed, *here)
    make("elsewhere", *signed, "-addext", "subjectAltName=DNS:camera.invalid")
    make("self-signed", *here)
    return folder


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(params=["the system's store", "a CA file"])
def read(request, certificates, monkeypatch):
    """Reads a URL's pictures, trusting the authority in one of the two ways."""
    ca_file = certificates / "authority.pem"
    if request.param == "the system's store":
        monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
        ca_file = None
    settings = Settings(ca_file=ca_file)
    return lambda url: [
        each.frame.to_ndarray(format="rgb24") for each in Stream(url, settings).play()
    ]


class Files(http.server.SimpleHTTPRequestHandler):
    """Serves a folder, and asks for a password where the URL has /private. /to/URL redirects."""

    def do_GET(self):
        self.server.heard.append(self.headers["Authorization"])
        if self.path.startswith("/to/"):
            self.answer(302, "Location", self.path.removeprefix("/to/"))
        elif self.path.startswith("/private") and not self.headers["Authorization"]:
            self.answer(401, "WWW-Authenticate", 'Basic realm="camera"')
        else:
            self.path = self.path.removeprefix("/private")
            super().do_GET()

    def answer(self, status, *header):
        self.send_response(status)
        self.send_header(*header)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Listener(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            if opening := self.request.recv(100):
                self.server.heard.append(opening)


@pytest.fixture
def serve(certificates, tmp_path):
    """`serve(certificate)` gives a server's host and port, and a list of what it has heard."""
    with contextlib.ExitStack() as stack:

        def start(certificate, handler=None):
            handler = handler or functools.partial(Files, directory=tmp_path)
            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
            server.heard, server.handle_error = [], lambda *_: None
            if certificate:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(
                    *(certificates / f"{certificate}.{e}" for e in ("pem", "key"))
                )
                server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return f"127.0.0.1:{server.server_port}", server.heard

        yield start


@pytest.fixture
def clip(tmp_path):
    """Also as sealed.ts, encrypted as HLS does it."""
    (tmp_path / "key").write_bytes(KEY)
    make_clip(tmp_path / "clip.ts")
    encrypt = f"openssl aes-128-cbc -K {KEY.hex()} -iv {'0' * 32} -in clip.ts -out sealed.ts"
    subprocess.run(encrypt.split(), cwd=tmp_path, check=True)
    return tmp_path / "clip.ts"


def write_playlist(path, *segments, key=None):
    lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:1"]
    lines += [f'#EXT-X-KEY:METHOD=AES-128,URI="{key}"'] if key else []
    lines += [f"#EXTINF:0.4,\n{segment}" for segment in segments]
    path.write_text("\n".join([*lines, "#EXT-X-ENDLIST\n"]))


def url_by_way_of(way, folder, front, target):
    """A URL that leads to `target`. All but the first begin at `front`."""
    playlist = folder / "list.m3u8"
    match way:
        case "directly":
            return f"{target}/clip.ts"
        case "redirect":
            return f"{front}/to/{target}/clip.ts"
        case "segment":
            write_playlist(playlist, f"{target}/clip.ts")
        case "redirected segment":
            write_playlist(playlist, f"{front}/to/{target}/clip.ts")
        case "encrypted segment":
            write_playlist(playlist, f"{target}/sealed.ts", key="key")
        case "key":
            write_playlist(playlist, "sealed.ts", key=f"{target}/key")
        case "variant":
            write_playlist(folder / "variant.m3u8", "clip.ts")
            playlist.write_text(f"#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\n{target}/variant.m3u8\n")
    return f"{front}/list.m3u8"


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(
    "way",
    [
        "directly",
        "redirect",
        "segment",
        "redirected segment",
        "encrypted segment",
        "key",
        "variant",
    ],
)
def test_only_a_server_with_a_good_certificate_gets_the_password(read, serve, clip, scheme, way):
    front = f"{scheme}://{serve('good' if scheme == 'https' else None)[0]}"

    def read_from(host):
        return read(url_by_way_of(way, clip.parent, front, f"https://{LOGIN}@{host}/private"))

    for certificate, cause in BAD.items():
        host, heard = serve(certificate)
        with pytest.raises(VideoError, match=cause) as caught:
            read_from(host)
        assert heard == []
        assert "secret" not in str(caught.value)
    host, heard = serve("good")
    assert np.array_equal(read_from(host), decoded(clip))
    assert f"Basic {base64.b64encode(LOGIN.encode()).decode()}" in heard


@pytest.mark.parametrize("scheme", ["rtsps", "rtmps", "rtmpts"])
def test_other_protocols_speak_only_to_a_good_certificate(read, serve, scheme):
    for certificate, cause in [*BAD.items(), ("good", "^(?!.*certificate)")]:
        host, heard = serve(certificate, Listener)
        with pytest.raises(VideoError, match=cause):
            read(f"{scheme}://{LOGIN}@{host}/live/cam")
        assert bool(heard) == (certificate == "good")


def test_a_bare_tls_stream_is_checked(read, serve, clip):
    class Sender(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(clip.read_bytes())
            self.request.unwrap()

    for certificate, cause in BAD.items():
        with pytest.raises(VideoError, match=cause):
            read(f"tls://{serve(certificate, Sender)[0]}")
    assert np.array_equal(read(f"tls://{serve('good', Sender)[0]}"), decoded(clip))


@pytest.mark.parametrize("rest", [[], ["clip.ts"]], ids=["last", "midway"])
def test_a_late_segment_that_is_refused_is_not_skipped_in_silence(read, serve, clip, rest):
    (good, _), (bad, heard) = serve("good"), serve("self-signed")
    make_clip(clip.with_name("long.ts"), times_ms=range(0, 20_000, 40))
    segments = ["long.ts", "long.ts", f"https://{bad}/clip.ts", *rest]
    write_playlist(clip.with_name("list.m3u8"), *segments)
    with pytest.raises(VideoError, match="certificate"):
        read(f"https://{good}/list.m3u8")
    assert heard == []


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_a_playlist_on_disk_reaches_no_server(serve, clip, capsys, prefix):
    host, heard = serve("self-signed")
    write_playlist(playlist := clip.with_name("list.m3u8"), f"https://{LOGIN}@{host}/clip.ts")
    assert "secret" not in refusal(capsys, "pub", "cam", f"{prefix}{playlist}")
    assert heard == []


def test_the_command_trusts_the_ca_file_and_no_other(
    certificates, serve, clip, capsys, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "authority.pem"))
    own = "--ca-file", certificates / "self-signed.pem"
    url = f"https://{LOGIN}@{serve('self-signed')[0]}/private/clip.ts"
    line = refusal(capsys, "pub", "cam", url)
    assert ("--ca-file" in line, "secret" in line) == (True, False)
    assert run_here("pub", "cam", url, "--fps", 0, *own) == 0
    assert "Published 10 frames" in capsys.readouterr().out
    assert "certificate" in refusal(
        capsys, "pub", "cam", f"https://{serve('good')[0]}/clip.ts", *own
    )


@pytest.mark.parametrize(("name", "cause"), [("gone", "not a file"), ("key", "no certificate")])
def test_a_bad_ca_file_is_refused(clip, capsys, name, cause):
    assert cause in refusal(capsys, "pub", "cam", clip, "--ca-file", clip.with_name(name), status=2)
