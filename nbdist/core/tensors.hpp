// Reads many tensors' layouts through DLPack's C exchange API, a function table of their class.
// `Tensor.numpy()` would cost more than reducing a small gradient. _native.pyi documents these.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

namespace nbdist::python {

nanobind::object view_tensors(nanobind::list tensors);
std::optional<uint64_t> hash_dense_layouts(nanobind::list tensors);

}  // namespace nbdist::python
