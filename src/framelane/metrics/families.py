"""Which metrics there are. A new one is a line in one of the tables."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from prometheus_client import Metric
from prometheus_client.utils import floatToGoString

from framelane._text import storable
from framelane.metrics.tracker import Entry, State
from framelane.monitor.records import LATENCY_BOUNDS_S, Lane, Reader, Server

_Labels = dict[str, str]
# A metric's name, the record's field, and its help. Names that end in _total are counters.
_Table = Sequence[tuple[str, str, str]]

_LANE: _Table = (
    ("frames_total", "frames", "Frames published."),
    ("published_bytes_total", "bytes_published", "Bytes published."),
    ("wait_seconds_total", "waited_s", "Time that the writer waited for readers or a slot."),
    ("pool_bytes", "pool_bytes", "Shared memory for frames."),
)
_READER: _Table = (
    ("frames_total", "received", "Frames read."),
    ("dropped_frames_total", "dropped", "Frames skipped."),
    ("stall_seconds_total", "stalled_s", "Time that the writer waited for this reader."),
    ("unread_frames", "unread", "Frames published since the one last read."),
    ("depth_frames", "depth", "The reader's depth."),
    ("held_frames", "held", "Frames that the reader holds."),
    ("behind_seconds", "behind_s", "The age of the oldest unread frame."),
)
_SHARE: _Table = (
    ("members", "members", "Readers in the share."),
    ("waiting_frames", "waiting", "Frames for which no member has room."),
    ("owed_frames", "owed", "Frames that members have yet to finish."),
    ("done_frames_total", "done", "Frames finished."),
    ("retries_total", "retried", "Attempts beyond a frame's first."),
    ("given_up_frames_total", "given_up", "Frames at which three attempts failed."),
    ("dropped_frames_total", "dropped", "Frames for which there was no member."),
)
_COLLECTOR: _Table = (
    ("writers", "writers", "Writers that the collector reads now."),
    ("ended_writers_total", "writers_ended", "Writers that have ended."),
    ("failed_writers_total", "writers_failed", "Writers that died or failed."),
)
_SENDER: _Table = (
    ("frames_total", "frames", "Frames that one of a collector's writers published."),
    ("unread_frames", "unread", "Those of them that are unread."),
)
_SERVER: _Table = (
    ("workers", "workers", "Workers that run the function."),
    ("clients", "clients", "Connected clients."),
    ("queued_calls", "queued", "Calls that wait for a worker."),
    ("calls_total", "calls", "Calls served."),
    ("failed_calls_total", "failures", "Calls that got a RemoteError."),
    ("expired_calls_total", "expired", "Calls whose timeout passed in the queue."),
    ("cancelled_calls_total", "cancelled", "Calls that their client gave up in the queue."),
    ("refused_calls_total", "refused", "Calls that found the queue full."),
    ("restarts_total", "restarts", "Worker processes that died."),
    ("received_bytes_total", "bytes_received", "Bytes of the calls' arrays."),
    ("queue_seconds_total", "queue_s", "Time that calls waited for a worker."),
    ("copy_seconds_total", "copy_s", "Time that batches spent being copied."),
    ("compute_seconds_total", "compute_s", "Time that batches spent in the function."),
    ("pool_bytes", "pool_bytes", "Shared memory for replies."),
)


def families(entries: Iterable[Entry]) -> Iterator[Metric]:
    samples = _Samples()
    for entry in entries:
        labels = {"address": storable(entry.name)}
        for state in get_args(State):
            about = "1 for the state that a lane or server is in."
            samples.add("address_state", about, labels | {"state": state}, state == entry.state)
        samples.add("address_deaths_total", "Times that it died or failed.", labels, entry.deaths)
        if isinstance(entry.found, Lane):
            _add_lane(samples, entry, entry.found)
        elif isinstance(entry.found, Server):
            _add_server(samples, entry.found)
    return iter(samples.metrics.values())


class _Samples:
    def __init__(self) -> None:
        self.metrics: dict[str, Metric] = {}

    def family(self, name: str, about: str, kind: str) -> Metric:
        if name not in self.metrics:
            self.metrics[name] = Metric(f"framelane_{name}".removesuffix("_total"), about, kind)
        return self.metrics[name]

    def add(self, name: str, about: str, labels: _Labels, value: float | None) -> None:
        """What is unknown has no series."""
        if value is not None:
            family = self.family(name, about, "counter" if name.endswith("_total") else "gauge")
            family.add_sample(f"framelane_{name}", labels, float(value))

    def add_table(self, prefix: str, table: _Table, labels: _Labels, record: object) -> None:
        for name, field, about in table:
            self.add(f"{prefix}_{name}", about, labels, getattr(record, field))


def _add_lane(samples: _Samples, entry: Entry, lane: Lane) -> None:
    labels = {"lane": storable(lane.name)}
    since_s = time.monotonic() - entry.at  # These go on growing while a writer is paused.
    age_s = None if lane.idle_s is None else lane.idle_s + since_s
    outage_s = 0 if lane.outage is None else lane.outage_s + since_s
    facts = {"pid": str(lane.pid), "device": lane.device}
    samples.add("lane_info", "The lane's process and device.", labels | facts, 1)
    samples.add_table("lane", _LANE, labels, lane)
    samples.add("lane_readers", "Attached readers.", labels, len(lane.readers))
    samples.add("lane_last_frame_age_seconds", "Time since the last frame.", labels, age_s)
    samples.add("lane_outage_seconds", "How long its source has been down.", labels, outage_s)
    for reader in lane.readers:
        own = labels | {"reader": reader.name, "index": str(entry.reader_indexes[reader.id])}
        facts = {"pid": str(reader.pid), "mode": reader.mode, "share": reader.share or ""}
        samples.add("reader_info", "The reader's process, mode and share.", own | facts, 1)
        samples.add_table("reader", _READER, own, reader)
        _add_latencies(samples, own, reader)
        if lane.is_collector:
            samples.add_table("collector", _COLLECTOR, labels, reader)
    for share in lane.shares:
        samples.add_table("share", _SHARE, labels | {"share": share.name}, share)
    for sender in lane.senders:
        own = labels | {"sender": sender.name, "index": str(entry.sender_indexes[sender.id])}
        samples.add_table("sender", _SENDER, own, sender)


def _add_latencies(samples: _Samples, labels: _Labels, reader: Reader) -> None:
    about = "Time from the publishing of a frame until it was read."
    family = samples.family("reader_latency_seconds", about, "histogram")
    bounds = map(floatToGoString, [*LATENCY_BOUNDS_S, float("inf")])
    for bound, count in zip(bounds, itertools.accumulate(reader.latency_counts), strict=True):
        family.add_sample(f"{family.name}_bucket", labels | {"le": bound}, count)
    family.add_sample(f"{family.name}_count", labels, sum(reader.latency_counts))
    family.add_sample(f"{family.name}_sum", labels, reader.latency_total_s)


def _add_server(samples: _Samples, server: Server) -> None:
    labels = {"server": storable(server.name)}
    facts = {"pid": str(server.pid), "device": ",".join(dict.fromkeys(server.devices))}
    samples.add("server_info", "The server's process and devices.", labels | facts, 1)
    samples.add_table("server", _SERVER, labels, server)
    if server.processes or server.restarts:
        about = "Worker processes that are ready."
        samples.add("server_processes", about, labels, len(server.processes))
    samples.add("server_batches_total", "Batches run.", labels, sum(server.batch_sizes.values()))
