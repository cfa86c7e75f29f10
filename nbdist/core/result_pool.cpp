#include "result_pool.hpp"

#include <algorithm>
#include <span>
#include <vector>

#include "numpy_api.hpp"
#include "system.hpp"

namespace nb = nanobind;

namespace nbdist {
namespace {

constexpr size_t kMaxFreeBlockCount = 4;

std::vector<std::span<std::byte>> free_blocks;  // guarded by the GIL

const PyDataMemAllocator& get_default_allocator() {
  return static_cast<PyDataMem_Handler*>(
             PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler"))
      ->allocator;
}

void* allocate_block(void* context, size_t bytes) {
  const auto block = std::ranges::find(free_blocks, bytes, &std::span<std::byte>::size);
  if (block != free_blocks.end()) {
    void* data = block->data();
    free_blocks.erase(block);
    return data;
  }
  clear_result_pool();  // so that the pool never raises the peak of the results' memory
  void* data = get_default_allocator().malloc(context, bytes);
  if (data) prefault_pages(static_cast<std::byte*>(data), bytes);
  return data;
}

void free_block(void* context, void* data, size_t bytes) {
  if (free_blocks.size() == kMaxFreeBlockCount)
    return get_default_allocator().free(context, data, bytes);
  mark_reclaimable(free_blocks.emplace_back(static_cast<std::byte*>(data), bytes));
}

PyObject* create_handler() {
  static PyDataMem_Handler handler{"nbdist", 1, get_default_allocator()};
  handler.allocator.malloc = allocate_block;
  handler.allocator.free = free_block;
  return PyCapsule_New(&handler, "mem_handler", nullptr);
}

}  // namespace

PooledAllocation::PooledAllocation(size_t bytes) {
  if (bytes < kLargeArrayBytes) return;
  static PyObject* const handler = create_handler();
  previous_handler_ = nb::steal(PyDataMem_SetHandler(handler));
  if (!previous_handler_) throw nb::python_error();
}

PooledAllocation::~PooledAllocation() {
  if (!previous_handler_) return;
  const nb::error_scope allocation_error;
  Py_XDECREF(PyDataMem_SetHandler(previous_handler_.ptr()));
}

void clear_result_pool() {
  const auto& allocator = get_default_allocator();
  for (const auto block : free_blocks) allocator.free(allocator.ctx, block.data(), block.size());
  free_blocks.clear();
}

}  // namespace nbdist
