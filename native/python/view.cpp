// The per-frame half of framelane's View. A GPU often idles until a kernel has this address.
#include "cuda/early_switch.h"
#include "python/arrays.h"

namespace framelane {
namespace {

struct ViewObject {
  PyObject ob_base;
  PyObject *lease, *layout;
  size_t index;
  uint64_t offset;
  bool writable;
  bool is_idle;  // Counted in the lease's `idle_views`.
};

PyTypeObject* view_type;

ViewObject& as_view(PyObject* self) { return *reinterpret_cast<ViewObject*>(self); }

nb::object make(PyTypeObject* type, nb::object lease, nb::object layout, size_t index,
                bool writable) {
  Lease& leased = as_lease(lease);
  const uint64_t offset = as_layout(layout.ptr()).arrays.at(index).offset;
  ViewObject* view;
  nb::object object = allocate(type, view);
  view->lease = lease.release().ptr();
  view->layout = layout.release().ptr();
  view->index = index;
  view->offset = offset;
  view->writable = writable;
  view->is_idle = true;
  ++leased.idle_views;
  return object;
}

PyObject* construct(PyTypeObject* type, PyObject* args, PyObject*) {
  return guarded([&]() -> nb::object {
    PyObject *lease, *layout;
    Py_ssize_t index;
    int writable;
    if (!PyArg_ParseTuple(args, "OO!np:View", &lease, nb::type<PythonLayout>().ptr(), &layout,
                          &index, &writable)) {
      return {};
    }
    return make(type, nb::borrow(lease), nb::borrow(layout), index, writable);
  });
}

void end_idleness(ViewObject& view) {
  if (std::exchange(view.is_idle, false)) --as_lease(view.lease).idle_views;
}

void dealloc(PyObject* self) {
  const BindingLock lock{};
  end_idleness(as_view(self));
  Py_XDECREF(as_view(self).lease);
  Py_XDECREF(as_view(self).layout);
  free_instance(self);
}

PyObject* get_address(PyObject* self, void*) {
  const BindingLock lock{};
  return PyLong_FromVoidPtr(as_lease(as_view(self).lease).data + as_view(self).offset);
}

PyObject* get_writable(PyObject* self, void*) {
  const BindingLock lock{};
  return PyBool_FromLong(as_view(self).writable && !as_lease(as_view(self).lease).is_sealed);
}

PyObject* data_ptr(PyObject* self, PyObject*) {
  return guarded([&] {
    Lease& lease = as_lease(as_view(self).lease);
    if (lease.context) gpu_use(lease).add_unknown(lease.context);
    if (lease.context && lease.is_frame) EarlySwitch::note_use();
    return owned(get_address(self, nullptr));
  });
}

PyObject* note_borrower(PyObject* self, PyObject*) {
  const BindingLock lock{};
  end_idleness(as_view(self));
  Py_RETURN_NONE;
}

PyObject* serve_frames(PyObject* type, PyObject*) {
  view_type = reinterpret_cast<PyTypeObject*>(Py_NewRef(type));
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"data_ptr", data_ptr, METH_NOARGS,
     "data_ptr($self)\n--\n\n"
     "The address of the first element, for a kernel of your own. It holds while the view does.\n\n"
     "Do not write to a draft's address after publishing: that reaches the readers."},
    {"_note_borrower", note_borrower, METH_NOARGS, nullptr},
    {"_serve_frames", serve_frames, METH_NOARGS | METH_CLASS, nullptr},
    {}};

PyMemberDef members[] = {{"_lease", T_OBJECT, offsetof(ViewObject, lease), READONLY, nullptr},
                         {"_layout", T_OBJECT, offsetof(ViewObject, layout), READONLY, nullptr},
                         {"_index", T_ULONG, offsetof(ViewObject, index), READONLY, nullptr},
                         {}};

PyGetSetDef properties[] = {{"_address", get_address, nullptr, nullptr, nullptr},
                            {"_writable", get_writable, nullptr, nullptr, nullptr},
                            {}};

}  // namespace

nb::object only_view(PyObject* lease, PyObject* layout, bool writable) {
  // Owned from here: allocating can run the collector, and so another thread's release().
  return make(view_type, nb::borrow(lease), nb::borrow(layout), 0, writable);
}

void bind_view(Module& module) {
  PyType_Slot slots[] = {slot(Py_tp_new, construct), slot(Py_tp_dealloc, dealloc),
                         {Py_tp_methods, methods},   {Py_tp_getset, properties},
                         {Py_tp_members, members},   {}};
  view_type = add_type(module, "framelane._native.ViewBase", sizeof(ViewObject), slots);
}

}  // namespace framelane
