// One message of each type, and one layout, with a different value in every field.
#pragma once

#include <map>

#include "protocol/arrays.h"
#include "protocol/messages.h"

namespace framelane::test {

inline Join example_join() {
  Join join{};
  join.token = 0x1122334455667788;
  join.pid = 4321;
  join.latency_us = 250;
  join.mode = Mode::kFifo;
  join.depth = 5;
  join.max_held = 8;
  join.name.assign("détecteur");
  join.share.assign("detect");
  return join;
}

inline Status example_status() {
  Status status{};
  WriterStatus& writer = status.writer;
  writer.pid = 1;
  writer.epoch = 2;
  writer.frames = 3;
  writer.bytes_published = 4;
  writer.bytes_copied = 5;
  writer.drafts_copied = 6;
  writer.pool_bytes = 7;
  writer.slots = 8;
  writer.waited_ns = 9;
  writer.gpu_ordinal = -1;
  writer.is_collector = 1;
  writer.name.assign("cam");
  writer.outage_ns = 10;
  writer.idle_ns = 11;
  writer.outage.assign("unplugged");
  ReaderStatus& reader = status.readers.emplace_back();
  reader.join = example_join();
  reader.join.mode = Mode::kRecent;
  reader.join.share.assign("");
  reader.is_attached = 1;
  reader.received = 12;
  reader.dropped = 13;
  reader.unread = 14;
  reader.held = 15;
  reader.behind_ns = 16;
  reader.latency_ns = 17;
  reader.stalled_ns = 18;
  reader.owed = 19;
  reader.writers = 20;
  reader.writers_ended = 21;
  reader.writers_failed = 22;
  reader.id = 23;
  reader.latencies.total_ns = 24;
  for (size_t i = 0; i < kLatencyBuckets; ++i) reader.latencies.counts[i] = 100 + i;
  ShareStatus& share = status.shares.emplace_back();
  share.members = 31;
  share.waiting = 32;
  share.owed = 33;
  share.done = 34;
  share.retried = 35;
  share.given_up = 36;
  share.dropped = 37;
  share.name.assign("detect");
  SenderStatus& sender = status.senders.emplace_back();
  sender.pid = 41;
  sender.frames = 42;
  sender.unread = 43;
  sender.id = 44;
  sender.name.assign("actor");
  return status;
}

inline std::map<std::string, Message> example_messages() {
  Welcome welcome{};
  welcome.start = 99;
  welcome.flags = Welcome::kOnGpu | Welcome::kCountedMissedFrames;
  std::memcpy(welcome.gpu_uuid, "0123456789abcdef", 16);
  AddBlock block{};
  block.id = 7;
  block.is_on_host = 1;
  block.size = 4096;
  Introduction introduction{};
  introduction.state = kFailed;
  introduction.name.assign("actor");
  return {{"Join", example_join()},
          {"Welcome", welcome},
          {"Refusal", refusal_for(Error(ErrorKind::kAccessDenied, "not you"))},
          {"AddBlock", block},
          {"DropBlocks", DropBlocks{2, {7, 9}}},
          {"GotBlocks", GotBlocks{3}},
          {"HeldBackBlocks", HeldBackBlocks{}},
          {"Inquiry", Inquiry{Inquiry::kFollows}},
          {"Sample", Sample{1.5, Sample::kHasInterval | Sample::kWithGpu}},
          {"Status", example_status()},
          {"ServiceMessage", ServiceMessage{"hello"}},
          {"Introduction", introduction},
          {"Progress", Progress{}},
          {"OwnerState", OwnerState{kClosed}}};
}

inline std::shared_ptr<const Layout> example_layout() {
  return Layout::create({{"image", {1, 1}, {3, 5, 7}}, {"t", {2, 8}, {}}}, true);
}

}  // namespace framelane::test
