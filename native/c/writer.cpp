// Writers and drafts, for C.
#include "lane/writer.h"

#include <cstdlib>

#include "c/support.h"
#include "cuda/driver.h"
#include "cuda/fence.h"
#include "cuda/memory.h"
#include "os/copy.h"
#include "transport/open.h"

using namespace framelane;

struct fl_writer {
  std::shared_ptr<Writer> core;
  InterruptibleCaller caller;
  SpinLock lock;
  std::shared_ptr<const Layout> last_layout;  // Streams repeat their shape.
};

struct fl_draft {
  std::shared_ptr<Writer> writer;
  std::shared_ptr<const Layout> layout;
  Slot slot;
  Arrays arrays;
  bool is_kept = false;  // Its loan has ended, and only the slot is still held.
};

namespace {

const Gpu* gpu_named(const char* device) {
  const std::string_view name = device ? device : "cpu";
  if (name == "cpu") return nullptr;
  if (name == "cuda") return &Gpu::current();
  if (!starts_with(name, "cuda:") || name.size() == 5 || name.size() > 9 ||
      name.find_first_not_of("0123456789", 5) != name.npos) {
    throw Error(ErrorKind::kInvalid, "a device is \"cpu\", \"cuda\" or \"cuda:N\", not '",
                printable(shortened(name, 80)), "'");
  }
  return &Gpu::by_ordinal(std::atoi(device + 5));
}

ElementType type_of(const DLTensor& tensor) {
  const auto [code, bits, lanes] = tensor.dtype;
  if (code == kDLOpaqueHandle && bits == 8 && (lanes == 16 || lanes == 32)) {
    return {uint8_t(lanes == 16 ? kDLFloat : kDLComplex), uint8_t(lanes)};
  }
  const ElementType type{code, uint8_t(bits / 8)};
  if (lanes != 1 || bits % 8 != 0 || type.is_long_double()) {
    throw Error(ErrorKind::kInvalid, "the DLPack type with code ", code, ", ", bits, " bits and ",
                lanes, " lanes is not supported");
  }
  return type;
}

bool describes(const Layout& layout, const fl_array* arrays, size_t count) {
  const auto is_equal = [&](const Array& known, const fl_array& given) {
    const DLTensor& tensor = given.tensor;
    return layout.is_named == (given.name != nullptr) &&
           (!given.name || known.name == given.name) && known.type == type_of(tensor) &&
           std::equal(known.shape.begin(), known.shape.end(), tensor.shape,
                      tensor.shape + tensor.ndim);
  };
  return std::equal(layout.arrays.begin(), layout.arrays.end(), arrays, arrays + count, is_equal);
}

std::shared_ptr<const Layout> layout_of(fl_writer& writer, const fl_array* arrays, size_t count) {
  if (count > 0) require(arrays, "arrays");
  for (size_t i = 0; i < count; ++i) {
    if (arrays[i].tensor.ndim < 0) throw Error(ErrorKind::kInvalid, "ndim must be 0 or more");
    if (arrays[i].tensor.ndim > 0) require(arrays[i].tensor.shape, "shape");
  }
  if (writer.core->is_inherited()) throw writer.core->ending();
  std::lock_guard lock(writer.lock);
  if (writer.last_layout && describes(*writer.last_layout, arrays, count))
    return writer.last_layout;
  std::vector<Array> described;
  for (size_t i = 0; i < count; ++i) {
    const auto& [name, tensor] = arrays[i];
    if (!name && count > 1)
      throw Error(ErrorKind::kInvalid, "each array of a frame needs a name of its own");
    described.push_back(
        {name ? name : "", type_of(tensor), {tensor.shape, tensor.shape + tensor.ndim}});
  }
  return writer.last_layout = Layout::create(std::move(described), count != 1 || arrays[0].name);
}

bool is_dense(const DLTensor& tensor, const Array& array) {
  for (size_t axis = 0; tensor.strides && axis < array.shape.size(); ++axis) {
    if (array.shape[axis] > 1 && tensor.strides[axis] != array.strides[axis]) return false;
  }
  return true;
}

bool is_on_gpu(const DLTensor& tensor) {
  const DLDeviceType type = tensor.device.device_type;
  if (type == kDLCPU || type == kDLCUDAHost) return false;
  if (type == kDLCUDA || type == kDLCUDAManaged) return true;
  throw Error(ErrorKind::kInvalid, "arrays on DLPack's device type ", int(type),
              " are not supported");
}

// Copies the part of a strided array that begins at `axis`. Returns the end of the copy.
uint8_t* gather(uint8_t* to, const uint8_t* from, const DLTensor& tensor, const Array& array,
                size_t axis) {
  const size_t item = array.type.size;
  if (std::equal(array.strides.begin() + axis, array.strides.end(), tensor.strides + axis)) {
    const size_t size =
        axis == array.shape.size() ? item : item * array.shape[axis] * array.strides[axis];
    return static_cast<uint8_t*>(std::memcpy(to, from, size)) + size;
  }
  for (int64_t i = 0; i < array.shape[axis]; ++i) {
    to = gather(to, from + i * tensor.strides[axis] * int64_t(item), tensor, array, axis + 1);
  }
  return to;
}

// Adds what it queues to `work`.
void fill(Region& region, uint8_t* to, const DLTensor& tensor, const Array& array,
          void* named_stream, GpuWork& work) {
  if (array.size == 0) return;
  require(tensor.data, "data");
  const uint8_t* from = static_cast<const uint8_t*>(tensor.data) + tensor.byte_offset;
  const bool from_gpu = is_on_gpu(tensor);
  std::shared_ptr<Region> dense;
  if (!is_dense(tensor, array)) {
    if (from_gpu)
      throw Error(ErrorKind::kInvalid, "a GPU array must be dense. Loan a draft and fill that.");
    if (!region.gpu) return void(gather(to, from, tensor, array, 0));
    gather((dense = allocate_private(array.size))->address, from, tensor, array, 0);
    from = dense->address;
  }
  if (!from_gpu && !region.gpu) return copy_frame(to, from, array.size);

  const Gpu& gpu = from_gpu ? Gpu::by_ordinal(tensor.device.device_id) : *region.gpu;
  if (region.gpu && region.gpu != &gpu) {
    throw Error(ErrorKind::kInvalid, "the array is on ", gpu.name(), ", and the lane on ",
                region.gpu->name());
  }
  // Where pinning fails, as for a PCI device's memory, the driver stages the copy.
  if (uint8_t* const pinned = pinned_address(region, gpu, to)) to = pinned;
  const GpuStream stream = stream_from_handle(gpu.context, named_stream);
  const GpuWork others = from_gpu && !named_stream ? work_on(nullptr, &gpu) : GpuWork{};
  if (!order(others, {stream})) drain(others);
  if (std::count(work.begin(), work.end(), stream) == 0) work.push_back(stream);
  const InContext current(stream.context);
  check_gpu(driver().copy(to, from, array.size, stream.handle));
  if (!from_gpu || (!others.empty() && !order({stream}, others))) drain({stream});
}

// Whatever happens, the loan ends. The slot stays the caller's only if it `keeps` it.
template <class Fill>
fl_status publish(Writer& writer, const Layout& layout, Slot slot, const fl_publish_options* given,
                  Writer::Filled filled, uint64_t* seq, bool keeps, Fill fill) {
  GpuWork work;
  try {
    const auto options = with_defaults<fl_publish_options>(FL_PUBLISH_OPTIONS_INIT, given);
    fill(options.stream, work);
    if (options.meta_size > 0) require(options.meta, "meta");
    InterruptibleCaller caller;
    Outgoing frame(writer, layout, {static_cast<const char*>(options.meta), options.meta_size},
                   caller);
    frame.is_monotonic = options.timestamp_ns == FL_NOW;
    if (!frame.is_monotonic) frame.timestamp_ns = options.timestamp_ns;
    if (options.is_copy) filled = Writer::Filled::kByWrite;
    const uint64_t number = writer.publish(frame, slot, filled, work, !keeps);
    if (seq) *seq = number;
    return FL_OK;
  } catch (const std::exception&) {
    writer.abandon_draft();
    if (keeps) throw;
    writer.release_after(work.empty() ? work_on(nullptr, writer.options.gpu) : work, slot);
    throw;
  }
}

fl_status publish_draft(fl_draft* draft, const fl_publish_options* options, uint64_t* seq,
                        bool keeps) {
  require(draft, "draft");
  Writer& writer = *draft->writer;
  if (writer.is_inherited()) throw writer.ending();
  if (draft->is_kept) throw Error(ErrorKind::kInvalid, "a draft can be published only once");
  draft->is_kept = keeps;
  return publish(writer, *draft->layout, draft->slot, options, Writer::Filled::kInPlace, seq, keeps,
                 [&](void* stream, GpuWork& work) { work = work_on(stream, writer.options.gpu); });
}

void close(fl_writer* writer, const Writer::Failure& failure) {
  if (!writer) return;
  guarded([&] {
    InterruptibleCaller caller;
    Wait wait(caller, kForever);
    writer->core->wait_for_gpu(wait);
    writer->core->close(failure);
    return FL_OK;
  });
  delete writer;
}

}  // namespace

fl_status fl_writer_open(const char* address, const fl_writer_options* given, fl_writer** result) {
  return guarded([&] {
    require(result, "writer");
    *result = nullptr;
    require(address, "address");
    const auto options = with_defaults<fl_writer_options>(FL_WRITER_OPTIONS_INIT, given);
    const Address parsed = parse_address(address);
    WriterOptions chosen{gpu_named(options.device),
                         std::min<uint64_t>(options.max_bytes, INT64_MAX),
                         options.group ? Group(group_named(options.group)) : std::nullopt};
    if (options.connect_as) chosen.sender_name = options.connect_as;
    auto writer = std::make_unique<fl_writer>();
    writer->core = open_writer(parsed, chosen, writer->caller);
    *result = writer.release();
    return FL_OK;
  });
}

fl_status fl_writer_wait_for_readers(fl_writer* writer, uint32_t count, int64_t timeout_ns) {
  return guarded([&] {
    require(writer, "writer");
    Wait wait(writer->caller, as_timeout(timeout_ns));
    writer->core->wait_for_readers(count, wait);
    return FL_OK;
  });
}

fl_status fl_writer_write(fl_writer* writer, const fl_array* arrays, size_t count,
                          const fl_publish_options* options, int64_t timeout_ns, uint64_t* seq) {
  return guarded([&] {
    require(writer, "writer");
    const auto layout = layout_of(*writer, arrays, count);
    Wait wait(writer->caller, as_timeout(timeout_ns));
    const Slot slot = writer->core->loan(*layout, wait);
    if (!slot) return fail(writer->core->timed_out(timeout_ns));
    return publish(*writer->core, *layout, slot, options, Writer::Filled::kByWrite, seq, false,
                   [&](void* stream, GpuWork& work) {
                     for (size_t i = 0; i < count; ++i) {
                       const Array& array = layout->arrays[i];
                       fill(*slot.block->region, slot.data() + array.offset, arrays[i].tensor,
                            array, stream, work);
                     }
                   });
  });
}

fl_status fl_writer_loan(fl_writer* writer, const fl_array* arrays, size_t count,
                         int64_t timeout_ns, fl_draft** result) {
  return guarded([&] {
    require(result, "draft");
    *result = nullptr;
    require(writer, "writer");
    std::unique_ptr<fl_draft> draft(new fl_draft);
    draft->layout = layout_of(*writer, arrays, count);
    Wait wait(writer->caller, as_timeout(timeout_ns));
    draft->slot = writer->core->loan(*draft->layout, wait);
    if (!draft->slot) return fail(writer->core->timed_out(timeout_ns));
    draft->writer = writer->core;
    draft->arrays.describe(*draft->layout, draft->slot.data(), writer->core->options.gpu);
    *result = draft.release();
    return FL_OK;
  });
}

const fl_array* fl_draft_array(const fl_draft* draft, size_t index) {
  return draft ? draft->arrays.at(index) : nullptr;
}

fl_status fl_draft_publish(fl_draft* draft, const fl_publish_options* options, uint64_t* seq) {
  std::unique_ptr<fl_draft> owned(draft);
  const fl_status status = guarded([&] { return publish_draft(draft, options, seq, false); });
  if (draft && draft->is_kept) fl_draft_discard(owned.release(), nullptr);
  return status;
}

fl_status fl_draft_publish_and_keep(fl_draft* draft, const fl_publish_options* options,
                                    uint64_t* seq) {
  return guarded([&] { return publish_draft(draft, options, seq, true); });
}

void fl_draft_discard(fl_draft* draft, void* stream) {
  const std::unique_ptr<fl_draft> owned(draft);
  if (!draft || draft->writer->is_inherited()) return;
  GpuWork work;
  // A stream that cannot be used has no work, and must not cost the slot.
  guarded([&] {
    work = work_on(stream, draft->writer->options.gpu);
    return FL_OK;
  });
  guarded([&] {
    if (!draft->is_kept) draft->writer->abandon_draft();
    draft->writer->release_after(work, draft->slot);
    return FL_OK;
  });
}

fl_status fl_writer_get_stats(fl_writer* writer, fl_writer_stats* stats) {
  return guarded([&] {
    require(writer, "writer");
    const Status status = writer->core->status();
    const WriterStatus& own = status.writer;
    fl_writer_stats sum{
        0, own.epoch, own.frames, status.readers.size(), own.pool_bytes, own.waited_ns, 0, 0, 0, 0};
    for (const ShareStatus& share : status.shares) {
      sum.undone += share.waiting + share.owed;
      sum.retried += share.retried;
      sum.given_up += share.given_up;
      sum.dropped += share.dropped;
    }
    return copy_stats(sum, stats);
  });
}

void fl_writer_interrupt(fl_writer* writer) {
  if (!writer) return;
  writer->caller.is_interrupted = true;
  writer->core->wake();
}

void fl_writer_close(fl_writer* writer) { close(writer, std::nullopt); }

void fl_writer_fail(fl_writer* writer, const char* cause) { close(writer, cause ? cause : ""); }
