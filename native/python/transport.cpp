// Addresses, sockets and regions, for servers, monitors and the FMVK format.
#include "python/transport.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/callbacks.h"
#include "transport/announcement.h"
#include "transport/connector.h"
#include "transport/region_file.h"

namespace framelane {
namespace {

constexpr const char* kKinds[] = {"socket", "ivshmem", "fmvk"};

nb::bytes as_bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }

std::string as_path(nb::handle path) {
  return as_string(nb::bytes(owned(PyUnicode_EncodeFSDefault(nb::str(path).ptr()))));
}

double in_seconds(int64_t ns) { return static_cast<double>(ns) / kSecond; }

// With what only monitors need.
nb::dict as_full_dict(const Status& status) {
  nb::dict fields = as_dict(status);
  const int64_t idle_ns = status.writer.idle_ns;
  fields["idle_s"] = idle_ns < 0 ? nb::none() : nb::cast(in_seconds(idle_ns));
  for (size_t i = 0; i < status.readers.size(); ++i) {
    const Latencies& latencies = status.readers[i].latencies;
    const nb::object reader = fields["readers"][i];
    reader["id"] = status.readers[i].id;
    reader["latency_counts"] = std::vector(latencies.counts, std::end(latencies.counts));
    reader["latency_total_s"] = static_cast<double>(latencies.total_ns) / kSecond;
  }
  for (size_t i = 0; i < status.senders.size(); ++i) {
    fields["senders"][i]["id"] = status.senders[i].id;
  }
  return fields;
}

// A server's own messages are bytes, and a Status is a dict. Of the others only the type matters.
nb::object as_python(Received& received) {
  if (const auto* refusal = received.as<Refusal>()) throw error_of(*refusal);
  nb::object message = nb::str(received.as<Inquiry>() ? "Inquiry" : "other");
  if (const auto* own = received.as<ServiceMessage>()) message = as_bytes(own->bytes);
  if (const auto* status = received.as<Status>()) message = as_full_dict(*status);
  if (const auto* owner = received.as<OwnerState>()) {
    message = nb::str(std::array{"open", "closed", "failed"}.at(owner->state));
  }
  return nb::make_tuple(message, std::move(received.files));
}

void post_greeting(const Callback& callback, Channel channel, Received received) {
  const auto kept =
      std::make_shared<std::pair<Channel, Received>>(std::move(channel), std::move(received));
  callback.post([kept] {
    const nb::object greeting = as_python(kept->second);
    return nb::make_tuple(std::move(kept->first), greeting[0], greeting[1]);
  });
}

Sample sample_request(std::optional<double> interval_us, bool gpu) {
  return {interval_us.value_or(0),
          (interval_us ? Sample::kHasInterval : 0) | (gpu ? Sample::kWithGpu : 0)};
}

// Something of the link thread's that Python owns.
template <class Part>
struct Owned : Resident {
  void abandon() override { part.reset(); }
  void close() {
    const LinkLock link;
    part.reset();
    remove_resident(this);
  }
  std::optional<Part> part;
};

auto open_acceptor(nb::handle address, Group group, nb::handle on_greeting,
                   nb::handle on_profiler) {
  const Address place = as_address(address);
  const auto greet = [callback = Callback(on_greeting)](Channel& channel, Received& first) {
    if (first.as<Refusal>())
      throw Error(ErrorKind::kProtocol, "the peer sent a message out of turn");
    post_greeting(callback, std::move(channel), std::move(first));
  };
  const auto pass_on = [callback = Callback(on_profiler)](const Profiler& profiler) {
    Descriptor socket = Descriptor::duplicate(profiler.channel.fd());
    post_profiler(callback, profiler.id, std::move(socket), profiler.request);
  };
  const auto owned = std::make_shared<Owned<Acceptor>>();
  outlast_handover(python_caller(), [&] {
    owned->part.emplace(place, group, Acceptor::Owner{greet, {}, pass_on});
    add_resident(owned);
  });
  return owned;
}

auto open_connector(nb::handle address, const nb::bytes& greeting, nb::handle on_answer,
                    nb::handle on_failure) {
  Handshake::Owner owner{ServiceMessage{as_string(greeting)},
                         {},
                         [callback = Callback(on_answer)](Channel channel, Received answer) {
                           post_greeting(callback, std::move(channel), std::move(answer));
                         },
                         [callback = Callback(on_failure)](const Error& error) {
                           callback.post([error] { return nb::make_tuple(exception_for(error)); });
                         }};
  const std::string path = as_address(address).path;
  const auto owned = std::make_shared<Owned<Connector>>();
  const LinkLock link;
  owned->part.emplace(path, std::move(owner));
  add_resident(owned);
  return owned;
}

template <auto Method>
void call_connector(Owned<Connector>& self) {
  const LinkLock link;
  if (self.part) ((*self.part).*Method)();
}

void bind_addresses(Module& module) {
  module.def("parse_address", [](const nb::bytes& text, bool is_path) {
    const Address address = (is_path ? socket_at : parse_address)(as_string(text));
    return nb::make_tuple(as_bytes(address.path), kKinds[int(address.kind)]);
  });
  module.def("lane_folder", [] { return as_bytes(lane_folder()); });
  module.def("check_lane_folder", [] { check_folder_of(lane_folder() + "/" + kSocketSuffix); });
  module.def("sweep_lane_folder", sweep_lane_folder);
  module.def("ivshmem_devices", ivshmem_devices);
  module.def("group_named", [](const nb::bytes& name) { return group_named(as_string(name)); });
  module.def("has_full_backlog", [](nb::handle address) {
    return connect_to(new_socket().get(), as_address(address).path) == EAGAIN;
  });
}

void bind_channel(Module& module) {
  module.attr("LATENCY_BOUNDS_US") = std::vector(kLatencyBoundsUs, std::end(kLatencyBoundsUs));
  Class<Channel>(module, "Channel")
      .def("__init__", [](Channel* self, Descriptor& file) { new (self) Channel(std::move(file)); })
      .def_static("connect",
                  [](nb::handle address) { return Channel::connect(as_address(address).path); })
      .def_static("create_pair", &Channel::create_pair)
      .def("fileno", &Channel::fd)
      .def_prop_ro("pid", [](const Channel& self) { return self.peer().pid; })
      .def_prop_ro("uid", [](const Channel& self) { return self.peer().uid; })
      .def("send",
           [](const Channel& self, const nb::bytes& bytes, const std::vector<int>& fds) {
             return self && self.send(ServiceMessage{as_string(bytes)}, fds);
           })
      .def("ask_for_status", [](const Channel& self) { return self.send(Inquiry{}); })
      .def("follow", [](const Channel& self) { return self.send(Inquiry{Inquiry::kFollows}); })
      .def(
          "ask_for_samples",
          [](const Channel& self, std::optional<double> interval_us, bool gpu, int socket) {
            return self.send(sample_request(interval_us, gpu), {socket});
          },
          nb::arg().none(), nb::arg(), nb::arg())
      .def(
          "admit_profiler",
          [](const Channel& self, std::optional<double> interval_us, bool gpu, Descriptor& socket) {
            Received request{sample_request(interval_us, gpu), {}};
            request.files.push_back(std::move(socket));
            const LinkLock link;
            admit_profiler(self, request);
          },
          nb::arg().none(), nb::arg(), nb::arg())
      .def("refuse",
           [](const Channel& self, const nb::bytes& reason, bool for_a_limit) {
             const ErrorKind kind = for_a_limit ? ErrorKind::kLimitExceeded : ErrorKind::kProtocol;
             if (self) self.refuse(Error(kind, as_string(reason)));
           })
      .def("receive",
           [](const Channel& self) {
             std::optional<Received> received = self.receive();
             return received ? as_python(*received) : nb::none();
           })
      .def("receive_status",
           [](const Channel& self) {
             std::optional<Received> received = self.receive(kMaxStatusSize);
             return received ? nb::object(as_python(*received)[0]) : nb::none();
           })
      .def("close", &Channel::close);

  Class<Owned<Acceptor>>(module, "Acceptor")
      .def_static("open", open_acceptor, nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("close", &Owned<Acceptor>::close);

  Class<Owned<Connector>>(module, "Connector")
      .def_static("open", open_connector)
      .def("start", call_connector<&Connector::start>)
      .def("retry_later", call_connector<&Connector::retry_later>)
      .def_prop_ro("finds_nobody",
                   [](Owned<Connector>& self) {
                     const LinkLock link;
                     return self.part && self.part->finds_nobody();
                   })
      .def("explain_wait",
           [](Owned<Connector>& self) {
             std::string text;
             if (const LinkLock link; self.part) text = self.part->explain_wait("server");
             return as_text(text);
           })
      .def("close", &Owned<Connector>::close);
}

void bind_region_file(Module& module) {
  Class<RegionFile>(module, "RegionFile")
      .def("__init__", [](RegionFile* self, nb::handle address,
                          bool writable) { new (self) RegionFile(as_address(address), writable); })
      .def_static("explain_absence",
                  [](nb::handle address) {
                    const auto absence = RegionFile::explain_absence(as_address(address));
                    return absence ? as_text(*absence) : nb::none();
                  })
      .def_ro("size", &RegionFile::size)
      .def("address_of",
           [](const RegionFile& self, uint64_t offset) {
             return reinterpret_cast<uintptr_t>(self.at(offset));
           })
      .def("is_in_use",
           [](const RegionFile& self, bool to_write) {
             return self.is_in_use(to_write ? ErrorKind::kNameInUse : ErrorKind::kProtocol);
           })
      .def("is_replaced", &RegionFile::is_replaced)
      .def("taken", [](const RegionFile& self) { return exception_for(self.taken()); })
      .def("inspect_lane", [](const RegionFile& self) {
        const auto found = inspect_lane(self);
        return found ? nb::object(nb::make_tuple(as_full_dict(found->status), found->beat,
                                                 found->frame_bytes))
                     : nb::none();
      });
}

}  // namespace

Address as_address(nb::handle address) {
  const std::string kind = nb::cast<std::string>(address.attr("kind"));
  const auto index = std::find(std::begin(kKinds), std::end(kKinds), kind) - kKinds;
  const nb::bytes name(
      owned(PyUnicode_AsEncodedString(address.attr("name").ptr(), "utf-8", "backslashreplace")));
  return {as_string(name), as_path(address.attr("path")), static_cast<Address::Kind>(index)};
}

nb::dict as_dict(const ReaderStatus& status) {
  nb::dict fields;
  fields["name"] = as_text(status.join.name.view());
  fields["pid"] = status.join.pid;
  fields["mode"] = std::array{"fifo", "latest", "recent"}.at(size_t(status.join.mode));
  fields["share"] = status.join.has_share() ? as_text(status.join.share.view()) : nb::none();
  fields["owed"] = status.owed;
  fields["writers"] = status.writers;
  fields["writers_ended"] = status.writers_ended;
  fields["writers_failed"] = status.writers_failed;
  fields["depth"] = status.join.depth;
  fields["max_held"] = status.join.max_held;
  fields["latency_us"] = status.join.latency_us;
  fields["attached"] = status.is_attached != 0;
  fields["received"] = status.received;
  fields["dropped"] = status.dropped;
  fields["unread"] = status.unread;
  fields["held"] = status.held;
  fields["behind_s"] = in_seconds(status.behind_ns);
  fields["latency_s"] = in_seconds(status.latency_ns);
  fields["stalled_s"] = in_seconds(status.stalled_ns);
  return fields;
}

nb::dict as_dict(const Status& status) {
  const WriterStatus& writer = status.writer;
  nb::list readers, shares, senders;
  for (const ShareStatus& share : status.shares) {
    nb::dict fields;
    fields["name"] = as_text(share.name.view());
    fields["members"] = share.members;
    fields["waiting"] = share.waiting;
    fields["owed"] = share.owed;
    fields["done"] = share.done;
    fields["retried"] = share.retried;
    fields["given_up"] = share.given_up;
    fields["dropped"] = share.dropped;
    shares.append(fields);
  }
  for (const SenderStatus& sender : status.senders) {
    nb::dict fields;
    fields["name"] = as_text(sender.name.view());
    fields["pid"] = sender.pid;
    fields["frames"] = sender.frames;
    fields["unread"] = sender.unread;
    senders.append(fields);
  }
  for (const ReaderStatus& reader : status.readers) readers.append(as_dict(reader));
  nb::dict fields;
  fields["name"] = as_text(writer.name.view());
  fields["pid"] = writer.pid;
  fields["device"] = writer.gpu_ordinal < 0 ? "cpu" : concat("cuda:", writer.gpu_ordinal);
  fields["epoch"] = writer.epoch;
  fields["frames"] = writer.frames;
  fields["bytes_published"] = writer.bytes_published;
  fields["bytes_copied"] = writer.bytes_copied;
  fields["drafts_copied"] = writer.drafts_copied;
  fields["pool_bytes"] = writer.pool_bytes;
  fields["slots"] = writer.slots;
  fields["waited_s"] = in_seconds(writer.waited_ns);
  fields["readers"] = readers;
  fields["shares"] = shares;
  fields["is_collector"] = writer.is_collector != 0;
  fields["senders"] = senders;
  fields["outage"] = writer.outage.bytes[0] ? as_text(writer.outage.view()) : nb::none();
  fields["outage_s"] = in_seconds(writer.outage_ns);
  return fields;
}

void bind_transport(Module& module) {
  bind_addresses(module);
  bind_channel(module);
  bind_region_file(module);
}

}  // namespace framelane
