// Reduction kernels, which use the widest vectors that the CPU supports.
#pragma once

#include <cstddef>
#include <span>

#include "dtype.hpp"

namespace nbdist {

// Reduces `bytes` of all `sources` in order, and stores the result in all `targets`. A target may
// alias a source. No alignment is required.
using Reducer = void (*)(std::span<const std::byte* const> sources,
                         std::span<std::byte* const> targets, size_t bytes);

// Returns null if `op` is undefined for `dtype`, or if its result would have another dtype.
Reducer find_reducer(DType dtype, Op op);

}  // namespace nbdist
