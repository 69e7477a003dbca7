// The `Scalar[]` fields of a recorded frame. In Python, a detector's boxes took several times as
// long as all the rest of a small frame.
#include <cmath>

#include "python/support.h"

namespace framelane {
namespace {

constexpr uint32_t kMaxScalars = 256;
constexpr size_t kMaxCharacters = 256;  // Of a name and of a text.

std::string_view shortened(std::string_view utf8) {
  if (utf8.size() <= kMaxCharacters) return utf8;
  for (size_t i = 0, characters = 0; i < utf8.size(); ++i) {
    if ((utf8[i] & 0xC0) != 0x80 && characters++ == kMaxCharacters) return utf8.substr(0, i);
  }
  return utf8;
}

class ScalarList {
 public:
  ScalarList(size_t offset, nb::handle skipped_type) : offset_(offset), skipped_(skipped_type) {}

  void add(nb::handle value, size_t depth = 0) {
    if (depth > kMaxCharacters) return;  // Its name would not tell it from others.
    const auto add_under = [&](std::string_view key, nb::handle item) {
      const size_t size = name_.size();
      if (depth > 0) name_ += '/';
      name_ += shortened(key);
      add(item, depth + 1);
      name_.resize(size);
      return count_ < kMaxScalars;
    };
    if (PyDict_CheckExact(value.ptr())) {
      for (const auto [key, item] : nb::borrow<nb::dict>(value)) {
        if (!add_under(text_of(nb::str(key)), item)) return;
      }
    } else if (PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr())) {
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value.ptr()); ++i) {
        if (!add_under(std::to_string(i), PySequence_Fast_GET_ITEM(value.ptr(), i))) return;
      }
    } else if (PyFloat_CheckExact(value.ptr()) || PyLong_Check(value.ptr())) {
      add_scalar(PyFloat_AsDouble(value.ptr()), "");
    } else if (!value.type().is(skipped_)) {
      add_scalar(NAN, text_of(nb::str(value)));
    }
  }

  nb::bytes finish() {
    std::memcpy(bytes_.data(), &count_, sizeof count_);
    return nb::bytes(bytes_.data(), size_);
  }

 private:
  static std::string_view text_of(const nb::str& text) {
    Py_ssize_t size;
    const char* const utf8 = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
    if (!utf8) throw nb::python_error();
    return {utf8, size_t(size)};
  }

  void add_scalar(double number, std::string_view text) {
    const std::string_view texts[] = {shortened(name_), shortened(text)};
    const auto padded = [](std::string_view each) { return 4 + (each.size() + 4) / 4 * 4; };
    const size_t start = size_ + (offset_ + size_) % 8;
    size_ = start + sizeof number + padded(texts[0]) + padded(texts[1]);
    if (size_ > bytes_.size()) bytes_.resize(4 * size_);
    std::memcpy(&bytes_[start], &number, sizeof number);
    char* at = &bytes_[start + sizeof number];
    for (const std::string_view each : texts) {
      const uint32_t size = each.size() + 1;  // With the zero that ends it.
      std::memcpy(at, &size, sizeof size);
      each.copy(at + sizeof size, each.size());
      at += padded(each);
    }
    ++count_;
  }

  const size_t offset_;
  const nb::handle skipped_;
  std::string name_;
  uint32_t count_ = 0;
  size_t size_ = sizeof count_;
  std::string bytes_ = std::string(1024, '\0');  // Zeros follow what is in use.
};

}  // namespace

void bind_cdr_scalars(Module& module) {
  // It begins at `offset` in its message, and both that and its size are multiples of 4.
  module.def("cdr_scalars", [](nb::handle value, size_t offset, nb::handle skipped_type) {
    ScalarList list(offset, skipped_type);
    list.add(value);
    return list.finish();
  });
}

}  // namespace framelane
