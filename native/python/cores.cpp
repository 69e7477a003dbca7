// The core's Writer and Reader, for all that Python does with them off the per-frame path.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/callbacks.h"
#include "python/reader.h"
#include "python/transport.h"
#include "transport/open.h"
#include "transport/region_file.h"

namespace framelane {
namespace {

// An event loop's sleep on one end.
struct Sleep {
  int fd;
  std::function<void()> end;
};

// Its frames go to no reader. It keeps other writers of this kernel out of the region.
std::shared_ptr<Writer> open_fmvk_writer(const RegionFile& file, uint64_t max_bytes) {
  struct Locking : WriterTransport {
    Locking(Writer& writer, Descriptor lock) : WriterTransport(writer), lock(std::move(lock)) {}
    void close() override { lock.close(); }
    Descriptor lock;
  };
  without_gil([&] { file.reserve(file.size); });
  const LinkLock link;
  Descriptor lock = file.lock(), control;
  const auto writer = Writer::create(file.address.name, {nullptr, max_bytes, {}}, control);
  writer->start(std::make_unique<Locking>(*writer, std::move(lock)));
  return writer;
}

std::shared_ptr<Reader> open_any_reader(nb::handle address, const ReaderOptions& options) {
  const Address place = as_address(address);
  if (place.kind != Address::Kind::kFmvk) return open_reader(place, options, python_caller());
  require_socket(place, options.share || options.collect);
  const LinkLock link;  // Python polls for such frames, and the core only sleeps and ends.
  const auto reader = Reader::create(place.name, options);
  reader->start(std::make_unique<ReaderTransport>());
  return reader;
}

void init_options(ReaderOptions* self, const nb::bytes& name, uint32_t mode, int64_t depth,
                  int64_t max_held, int64_t latency_us, int64_t spin_ns, bool reconnect, bool copy,
                  bool writable, bool feeds_gpu, std::optional<nb::bytes> share,
                  std::optional<int64_t> collect) {
  new (self) ReaderOptions{as_string(name), Mode{mode}, depth,    max_held,        latency_us,
                           spin_ns,         reconnect,  copy,     Edits::kPrivate, as_string(share),
                           collect,         writable,   feeds_gpu};
}

std::shared_ptr<Writer> open_any_writer(nb::handle address, int ordinal, uint64_t max_bytes,
                                        Group group, std::optional<nb::bytes> sender_name) {
  const WriterOptions options{gpu_at(ordinal), max_bytes, group, as_string(sender_name)};
  return open_writer(as_address(address), options, python_caller());
}

// Those of this process that are open, but for a server's own.
std::vector<std::shared_ptr<Writer>> open_writers(bool with_private) {
  std::vector<std::shared_ptr<Writer>> writers;
  const LinkLock link;
  for (const auto& resident : residents()) {
    const auto writer = std::dynamic_pointer_cast<Writer>(resident);
    if (writer && !writer->is_closed() && (with_private || !writer->on_change))
      writers.push_back(writer);
  }
  return writers;
}

template <class End, void (End::*Method)(Wait&)>
void wait_with(End& end, nb::handle timeout) {
  Wait wait(python_caller(), as_timeout(timeout.ptr()));
  (end.*Method)(wait);
}

void bind_writer_core(Module& module) {
  Class<Writer>(module, "WriterCore")
      .def_static("open", open_any_writer)
      .def_static("open_fmvk", open_fmvk_writer)
      .def_static(
          "open_private",
          [](nb::handle address, Channel& channel, bool gives_frames_away, nb::handle on_change) {
            WriterOptions options;
            options.gives_frames_away = gives_frames_away;
            return open_private_writer(as_address(address).name, std::move(channel), options,
                                       Callback(on_change));
          })
      .def_static("all_open", open_writers)
      .def_prop_ro("is_open", &Writer::is_open)
      .def_prop_ro("is_closed", &Writer::is_closed)
      .def_prop_ro("is_private", [](const Writer& self) { return bool(self.on_change); })
      .def_prop_ro("committed",
                   [](Writer& self) { return self.is_inherited() ? 0 : self.committed(); })
      .def("ending", [](const Writer& self) { return exception_for(self.ending()); })
      .def(
          "timed_out",
          [](Writer& self, nb::handle timeout) {
            return exception_for(self.timed_out(as_timeout(timeout.ptr())));
          },
          nb::arg().none())
      .def("status", [](Writer& self) { return as_dict(self.status()); })
      .def("set_outage", [](Writer& self, const std::string& cause) { self.set_outage(cause); })
      .def(
          "wait_for_readers",
          [](Writer& self, uint32_t count, nb::handle timeout) {
            Wait wait(python_caller(), as_timeout(timeout.ptr()));
            self.wait_for_readers(count, wait);
          },
          nb::arg(), nb::arg().none())
      .def("wait_for_gpu", wait_with<Writer, &Writer::wait_for_gpu>, nb::arg().none())
      .def("arm",
           [](Writer& self) {
             const Waiter::Ticket ticket = self.arm();
             return Sleep{ticket.fd,
                          [writer = self.shared_from_this(), ticket] { writer->disarm(ticket); }};
           })
      .def("close", &Writer::close, nb::arg().none())
      .def(
          "close_until_exit",
          [](Writer& self, double patience_s, const Writer::Failure& if_late) {
            self.close_until_exit(static_cast<int64_t>(patience_s * kSecond), if_late);
          },
          nb::arg(), nb::arg().none())
      .def("decide_ending", &Writer::decide_ending, nb::arg().none());
  module.def("allow_descriptors", allow_descriptors);
  module.def("outlast_shares", [] {
    without_gil([] {
      const auto all = [] {
        const LinkLock link;
        return residents();
      }();
      for (const auto& resident : all) {
        if (const auto writer = std::dynamic_pointer_cast<Writer>(resident))
          writer->outlast_shares();
      }
    });
  });
  module.def("require_socket",
             [](nb::handle address) { require_socket(as_address(address), true); });
  module.def("require_options_for_region", [](nb::handle address, bool has_gpu, bool has_group) {
    require_options_for_region(as_address(address), has_gpu, has_group);
  });
}

void bind_reader_core(Module& module) {
  Class<ReaderOptions>(module, "ReaderOptions").def("__init__", init_options);
  Class<Connection>(module, "Connection").def_prop_ro("is_revoked", &Connection::is_revoked);
  Class<Reader>(module, "ReaderCore")
      .def_static("open", open_any_reader)
      .def_static("open_private",
                  [](nb::handle address, Channel& channel, const ReaderOptions& options,
                     nb::handle on_change) {
                    return open_private_reader(as_address(address).name, std::move(channel),
                                               options, Callback(on_change));
                  })
      .def_prop_ro("held", &Reader::held)
      .def_prop_ro("is_capped", &Reader::is_capped)
      .def_prop_ro("gpu", [](Reader& self) { return gpu_object(self.gpu()); })
      .def("is_ready", [](Reader& self) { return self.is_ready(); })
      .def("ending",
           [](Reader& self) {
             const auto ending = self.ending();
             return ending ? exception_for(*ending) : nb::none();
           })
      .def(
          "timed_out",
          [](Reader& self, nb::handle timeout) {
            return exception_for(self.timed_out(as_timeout(timeout.ptr())));
          },
          nb::arg().none())
      .def("status", [](Reader& self) { return as_dict(self.status()); })
      .def("wait_for_writer", wait_with<Reader, &Reader::wait_for_writer>, nb::arg().none())
      .def("wake", &Reader::wake)
      .def("set_task", [](Reader& self, uint64_t task) { self.task = task; })
      .def("arm",
           [](Reader& self) {
             Reader::Watched watched = self.arm();
             return Sleep{watched.ticket.fd, [keep = self.shared_from_this(), watched]() mutable {
                            Waiter::sleep(watched.ticket, 0);
                            watched.disarm();
                          }};
           })
      .def("close", &Reader::close);
}

}  // namespace

void bind_cores(Module& module) {
  Class<Sleep>(module, "Sleep").def_ro("fd", &Sleep::fd).def("end", [](Sleep& self) {
    if (self.end) std::exchange(self.end, nullptr)();
  });
  bind_writer_core(module);
  bind_reader_core(module);
}

}  // namespace framelane
