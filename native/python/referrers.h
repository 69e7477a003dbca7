// What keeps a Python object alive, where reference counts alone cannot tell.
#pragma once

#include "python/support.h"

namespace framelane {

// Whether `count` references to `object` are in the calling code's variables, or in lists, tuples,
// dicts or the `self` among them. It gives up after looking at `budget` objects. Without a GIL it
// leaves out all that another thread could reach.
//
// A slice, a memoryview or torch.from_numpy adds one reference to an array, just as a variable
// does. But they also keep its address, and so must be told apart.
bool is_kept_by_variables(PyObject* object, Py_ssize_t count, size_t budget);

// In a deallocator: whether the last reference lay in a function that an exception ended.
bool is_dropped_with_traceback();

}  // namespace framelane
