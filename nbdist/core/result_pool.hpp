// Reuses the memory of large results, since faulting in fresh pages takes longer than a transfer.
#pragma once

#include <nanobind/nanobind.h>

namespace nbdist {

// While one exists, this thread's new NumPy arrays use the pool if `bytes` is large. They own their
// data as usual, and return it to the pool when they are freed.
class PooledAllocation {
 public:
  explicit PooledAllocation(size_t bytes);
  ~PooledAllocation();

 private:
  nanobind::object previous_handler_;
};

void clear_result_pool();

}  // namespace nbdist
