// The per-frame half of framelane's View. A GPU often idles until a kernel has this address.
#include "arrays.h"

namespace framelane {
namespace {

struct ViewObject {
  PyObject ob_base;
  PyObject *lease, *layout;
  size_t index;
  uint8_t* address;
  char writable;
};

PyTypeObject* view_type;

ViewObject& as_view(PyObject* self) { return *reinterpret_cast<ViewObject*>(self); }

nb::object make(PyTypeObject* type, nb::object lease, nb::object layout, size_t index,
                bool writable) {
  uint8_t* address = as_lease(lease).data + as_layout(layout.ptr()).arrays.at(index).offset;
  ViewObject* view;
  nb::object object = allocate(type, view);
  view->lease = lease.release().ptr();
  view->layout = layout.release().ptr();
  view->index = index;
  view->address = address;
  view->writable = writable;
  return object;
}

PyObject* construct(PyTypeObject* type, PyObject* args, PyObject*) {
  return guarded([&]() -> nb::object {
    PyObject *lease, *layout;
    Py_ssize_t index;
    int writable;
    if (!PyArg_ParseTuple(args, "OO!np:View", &lease, nb::type<Layout>().ptr(), &layout, &index,
                          &writable)) {
      return {};
    }
    return make(type, nb::borrow(lease), nb::borrow(layout), index, writable);
  });
}

void dealloc(PyObject* self) {
  Py_XDECREF(as_view(self).lease);
  Py_XDECREF(as_view(self).layout);
  free_instance(self);
}

PyObject* data_ptr(PyObject* self, PyObject*) { return PyLong_FromVoidPtr(as_view(self).address); }

PyObject* serve_frames(PyObject* type, PyObject*) {
  view_type = reinterpret_cast<PyTypeObject*>(Py_NewRef(type));
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"data_ptr", data_ptr, METH_NOARGS,
     "data_ptr($self)\n--\n\n"
     "The address of the first element, for a kernel of your own. It holds while the view does.\n\n"
     "Name the kernel's stream with `stream=` when reading, releasing, loaning or publishing."},
    {"_serve_frames", serve_frames, METH_NOARGS | METH_CLASS, nullptr},
    {}};

PyMemberDef members[] = {{"_lease", T_OBJECT, offsetof(ViewObject, lease), READONLY, nullptr},
                         {"_layout", T_OBJECT, offsetof(ViewObject, layout), READONLY, nullptr},
                         {"_index", T_ULONG, offsetof(ViewObject, index), READONLY, nullptr},
                         {"_writable", T_BOOL, offsetof(ViewObject, writable), READONLY, nullptr},
                         {}};

}  // namespace

nb::object only_view(PyObject* lease, PyObject* layout, bool writable) {
  // Owned from here: allocating can run the collector, and so another thread's release().
  return make(view_type, nb::borrow(lease), nb::borrow(layout), 0, writable);
}

void bind_view(nb::module_& module) {
  PyType_Slot slots[] = {slot(Py_tp_new, construct),
                         slot(Py_tp_dealloc, dealloc),
                         {Py_tp_methods, methods},
                         {Py_tp_members, members},
                         {}};
  view_type = add_type(module, "framelane._native.ViewBase", sizeof(ViewObject), slots);
}

}  // namespace framelane
