"""`framelane metrics`, scraped over HTTP and read with the client library's parser."""

import contextlib
import http.client
import os
import re
import signal
import socket
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from monitored import FRAME, hold_addresses, started, write_for_ever
from prometheus_client.parser import text_string_to_metric_families
from support.commands import refusal, running
from support.processes import DEADLINE_S, eventually

import framelane as fl
from framelane.lane.internal import set_outage
from framelane.metrics import tracker
from framelane.metrics.endings import Endings
from framelane.monitor.watcher import watching


class Scrape:
    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]
        series = {(sample.name, *sorted(sample.labels.items())) for sample in self.samples}
        assert len(series) == len(self.samples)

    def find(self, name, **labels):
        named = (sample for sample in self.samples if sample.name == f"framelane_{name}")
        return [sample for sample in named if labels.items() <= sample.labels.items()]

    def __call__(self, name, **labels):
        """The value of the one such series, or None."""
        [value] = [sample.value for sample in self.find(name, **labels)] or [None]
        return value

    def by(self, label, name, **labels):
        return {sample.labels[label]: sample.value for sample in self.find(name, **labels)}

    def state(self, address):
        states = self.by("state", "address_state", address=address)
        return next((state for state, value in states.items() if value), None)


class Exporter:
    def __init__(self, process):
        self.process = process
        self.url = urlsplit(process.stdout.readline().decode().strip())

    def scrape(self):
        connection = http.client.HTTPConnection(self.url.netloc, timeout=DEADLINE_S)
        with contextlib.closing(connection):
            connection.request("GET", self.url.path)
            return Scrape(connection.getresponse().read().decode())

    def until(self, condition):
        """The first scrape that meets it. On a busy machine one may show the look before."""
        return eventually(lambda: condition(scrape := self.scrape()) and scrape)

    def until_state(self, address, state):
        return self.until(lambda scrape: scrape.state(address) == state)

    def until_followed(self, address):
        """Any look that begins after the one that found it will connect."""
        self.until_state(address, "up")
        with fl.Writer("marker"):
            self.until_state("marker", "up")
        self.until(lambda scrape: scrape.state("marker") != "up")


@contextlib.contextmanager
def exporting(*arguments):
    with running("metrics", "--port", 0, *arguments) as process:
        yield Exporter(process)


@pytest.fixture
def exporter():
    with exporting() as exporter:
        yield exporter


def test_a_lane_has_its_counts_drops_stalls_and_outage(exporter):
    odd = 'pre"view\\ é'
    with (
        fl.Writer("cam") as writer,
        fl.Reader("cam", name="slow", depth=3),
        fl.Reader("cam", name=odd, mode="latest") as preview,
    ):
        writer.wait_for_readers(2)
        for _ in range(3):
            writer.write(FRAME)
        with pytest.raises(fl.Timeout):
            writer.write(FRAME, timeout=0.05)
        preview.read()
        set_outage(writer, "unplugged")
        now = exporter.until(lambda scrape: scrape("lane_outage_seconds"))
        assert now("lane_wait_seconds_total") == writer.stats().waited_s > 0
    assert now("lane_frames_total", lane="cam") == 3
    assert now("lane_published_bytes_total") == 3 * FRAME.nbytes
    assert now("lane_info", pid=str(os.getpid()), device="cpu") == 1
    assert now.by("reader", "reader_dropped_frames_total") == {"slow": 0, odd: 2}
    assert now.by("reader", "reader_unread_frames") == {"slow": 3, odd: 0}
    assert now("reader_stall_seconds_total", reader="slow") > 0
    assert now("reader_stall_seconds_total", reader=odd) == 0


def test_the_histogram_and_the_age_are_those_of_the_frames(exporter):
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        began = time.monotonic()
        for _ in range(3):  # A burst, whose frames wait for ever longer.
            writer.write(FRAME)
        for _ in range(3):
            reader.read()
            time.sleep(0.11)
        now = exporter.until(lambda scrape: scrape("reader_frames_total") == 3)
        elapsed = time.monotonic() - began
        buckets = now.by("le", "reader_latency_seconds_bucket")
        assert buckets["0.1"] <= 1
        assert buckets["10.0"] == buckets["+Inf"] == now("reader_latency_seconds_count") == 3
        assert 0.33 <= now("reader_latency_seconds_sum") <= 3 * elapsed
        assert now("lane_last_frame_age_seconds") >= 0.22
        began = time.monotonic()
        for _ in range(5000):  # So fast that not every frame is timed.
            writer.write(FRAME[0])
            reader.read()
        now = exporter.until(lambda scrape: scrape("reader_frames_total") == 5003)
        assert now("reader_latency_seconds_count") == 5003
        assert now("lane_last_frame_age_seconds") <= time.monotonic() - began


def test_namesakes_keep_their_series_and_a_successor_reuses_one(exporter):
    def frames_are(counts):
        exporter.until(lambda scrape: scrape.by("index", "reader_frames_total") == counts)

    with fl.Writer("cam") as writer, fl.Reader("cam", name="worker") as first:
        writer.wait_for_readers(1)
        with fl.Reader("cam", name="worker") as second:
            writer.wait_for_readers(2)
            for reader in first, second, second:
                writer.write(FRAME)
                reader.read()
            frames_are({"0": 1, "1": 2})
            first.close()
            frames_are({"1": 2})
            with fl.Reader("cam", name="worker"):
                frames_are({"0": 0, "1": 2})


def test_counters_never_fall_while_frames_flow(exporter, spawn):
    started(spawn, write_for_ever, "cam")
    with fl.Reader("cam", mode="latest") as reader:
        before = {}
        for _ in range(20):
            reader.read()
            for family in exporter.scrape().families:
                for name, labels, value, *_ in family.samples if family.type != "gauge" else ():
                    key = name, *labels.values()
                    assert value >= before.get(key, 0)
                    before[key] = value
    assert before["framelane_lane_frames_total", "cam"] > 0


def test_a_death_is_counted_even_if_a_restart_hides_it_and_counters_reset(exporter, spawn):
    child = started(spawn, write_for_ever, "cam")
    exporter.until_followed("cam")
    before = exporter.until(lambda scrape: scrape("lane_frames_total", lane="cam") > 1)
    exporter.process.send_signal(signal.SIGSTOP)
    child.kill()
    with fl.Writer("cam") as writer:
        writer.write(FRAME)
        exporter.process.send_signal(signal.SIGCONT)
        now = exporter.until(
            lambda scrape: (
                scrape("address_deaths_total", address="cam")
                and scrape("lane_frames_total", lane="cam") == 1
            )
        )
    assert (now.state("cam"), now("address_deaths_total", address="cam")) == ("up", 1)
    assert now.find("lane_frames_total")[0].labels == before.find("lane_frames_total")[0].labels


def test_what_died_or_failed_is_told_from_what_closed(exporter, spawn):
    child = started(spawn, hold_addresses, ["killed"], ["killed-server"])
    with (  # noqa: PT012
        pytest.raises(ZeroDivisionError),
        fl.Writer("failed"),
    ):
        with fl.Writer("lane"), fl.Server("server", abs), fl.Reader("sink", collect=True):
            exporter.until_followed("sink")
        child.kill()
        fl.lanes()  # This removes what the dead have left.
        raise ZeroDivisionError
    dead, closed = ["killed", "killed-server", "failed"], ["lane", "server", "sink"]
    now = exporter.until(lambda scrape: {*map(scrape.state, dead + closed)} <= {"died", "closed"})
    for address in dead:
        assert (now.state(address), now("address_deaths_total", address=address)) == ("died", 1)
    for address in closed:
        assert (now.state(address), now("address_deaths_total", address=address)) == ("closed", 0)
    assert {sample.name for sample in now.samples} == {
        "framelane_address_state",
        "framelane_address_deaths_total",
    }


def test_what_has_ended_goes_unless_it_was_named(spawn):
    child = started(spawn, hold_addresses, ["cam"])
    with exporting("--keep", 0.05) as folder, exporting("--keep", 0.05, "cam", "never") as named:
        named.until_state("cam", "up")
        child.kill()
        folder.until(lambda scrape: not scrape.samples)
        now = named.until_state("cam", "died")
        assert (now.state("never"), now("address_deaths_total", address="cam")) == ("absent", 1)


def test_an_earlier_death_shows_and_outlasts_a_flood_of_closed_lanes(spawn, monkeypatch):
    monkeypatch.setattr(tracker, "MAX_ENDED", 3)
    started(spawn, hold_addresses, ["cam"]).kill()
    with watching([]) as watcher, contextlib.closing(Endings()) as endings:
        tracking = tracker.Tracker(watcher, endings, [], keep_s=3600)
        tracking.look()
        for number in range(10):
            with fl.Writer(f"job{number}"):
                tracking.look()
        assert {entry.name: (entry.state, entry.deaths) for entry in tracking.look()} == {
            "cam": ("died", 1),
            "job8": ("closed", 0),
            "job9": ("closed", 0),
        }


def test_a_paused_writer_keeps_its_series_and_ages_while_others_go_on(exporter, spawn):
    child = started(spawn, write_for_ever, "cam")
    exporter.until(lambda scrape: scrape("lane_frames_total"))
    child.pause()
    paused = exporter.until_state("cam", "not_answering")
    with fl.Writer("awake"):
        now = exporter.until_state("awake", "up")
    assert now("lane_frames_total", lane="cam") == paused("lane_frames_total") > 0
    assert now("lane_last_frame_age_seconds", lane="cam") > paused("lane_last_frame_age_seconds")
    child.resume()
    assert exporter.until_state("cam", "up")("address_deaths_total", address="cam") == 0


def test_it_is_no_reader_and_no_client(exporter):
    with fl.Writer("cam") as writer, fl.Server("detect", abs):
        exporter.until_followed("detect")
        with pytest.raises(fl.Timeout):
            writer.wait_for_readers(1, timeout=0)
        for _ in range(100):
            writer.write(FRAME, timeout=0)
        now = exporter.scrape()
    assert (now("lane_readers", lane="cam"), now("server_clients")) == (0, 0)


def test_shares_collectors_and_servers_are_covered_and_documented(exporter):
    with (
        fl.Writer("cam") as writer,
        fl.Reader("cam", share="detect") as member,
        fl.Reader("sink", collect=True) as collector,
        fl.Writer("sink", connect=True, name="actor") as staying,
        fl.Server("abs", abs) as server,
        fl.Client("abs") as client,
    ):
        writer.wait_for_readers(1)
        writer.write(FRAME)
        writer.write(FRAME)
        member.read().done()
        with fl.Writer("sink", connect=True, name="actor") as leaving:
            for sender in leaving, staying:
                sender.write(FRAME)
                collector.read()
        with pytest.raises(fl.Timeout):
            collector.read(timeout=0.05)
        client.call(FRAME)
        eventually(lambda: server.stats().calls)
        now = exporter.until(lambda scrape: scrape("server_calls_total", server="abs"))
    assert (now("share_done_frames_total", share="detect"), now("share_owed_frames")) == (1, 1)
    assert (now("collector_writers"), now("collector_ended_writers_total")) == (1, 1)
    assert now("sender_frames_total", lane="sink", sender="actor") == 1
    assert now("reader_latency_seconds_count", lane="sink") == 2
    assert 0.05 <= now("lane_last_frame_age_seconds", lane="sink") < DEADLINE_S
    assert (now("server_batches_total"), now("server_queued_calls")) == (1, 0)
    assert (now("server_refused_calls_total"), now("server_restarts_total")) == (0, 0)
    manual = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    names = {sample.name for sample in now.samples}
    assert set(re.findall(r"framelane_[a-z]+_[a-z_]+", manual)) <= names
    for family in now.families:
        _, prefix, name = family.name.split("_", 2)
        [row] = re.findall(rf"^\| `framelane_{prefix}_` .*", manual, re.MULTILINE)
        assert f"`{name}{'_total' * (family.type == 'counter')}`" in row


def test_it_listens_on_loopback_and_stops_quietly(exporter):
    assert exporter.url.hostname == "127.0.0.1"
    listening = f" 0100007F:{exporter.url.port:04X} 00000000:0000 0A "
    assert listening in Path("/proc/net/tcp").read_text()
    exporter.process.terminate()
    assert exporter.process.communicate(timeout=DEADLINE_S) == (b"", b"")
    assert exporter.process.returncode == 0


def test_a_port_in_use_and_bad_options_get_one_line(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal(capsys, "metrics", "--port", taken.getsockname()[1])
    assert "--keep" in refusal(capsys, "metrics", "--port", 0, "--keep", 0, status=2)
    assert "--port" in refusal(capsys, "metrics", status=2)
