#include "payload.hpp"

#include <cstdlib>
#include <utility>
#include <vector>

#include "system.hpp"

namespace nbdist {
namespace {

constexpr size_t kMaxAxes = 64;  // NumPy's limit
constexpr ssize_t kUnrollCount = 8;

// Calls `copy(address, range_offset, size)` for each contiguous run in a range of a strided array.
template <size_t item_bytes, class Copy>
void copy_strided(const Array& array, size_t offset, size_t byte_count, Copy copy) {
  const size_t last_axis = array.shape.size() - 1;
  ssize_t index[kMaxAxes];
  std::byte* address = array.data;
  for (size_t axis = last_axis + 1, quotient = offset / item_bytes; axis-- > 0;
       quotient /= array.shape[axis]) {
    index[axis] = quotient % array.shape[axis];
    address += index[axis] * array.strides[axis];
  }
  const ssize_t stride = array.strides[last_axis];
  for (size_t range_offset = 0; range_offset < byte_count;) {
    const ssize_t run_length = std::min<size_t>(array.shape[last_axis] - index[last_axis],
                                                (byte_count - range_offset) / item_bytes);
    if (stride == ssize_t(item_bytes)) {
      copy(address, range_offset, run_length * item_bytes);
    } else {
      const auto copy_element = [&](ssize_t i) {
        copy(address + i * stride, range_offset + i * item_bytes, item_bytes);
      };
      // A loop of constant length is unrolled. GCC ignores `#pragma unroll` here under LTO.
      ssize_t i = 0;
      for (; i + kUnrollCount <= run_length; i += kUnrollCount)
        for (ssize_t j = 0; j < kUnrollCount; ++j) copy_element(i + j);
      for (; i < run_length; ++i) copy_element(i);
    }
    range_offset += run_length * item_bytes;
    address += run_length * stride;
    index[last_axis] += run_length;
    for (size_t axis = last_axis; axis > 0 && index[axis] == array.shape[axis]; --axis) {
      address += array.strides[axis - 1] - array.shape[axis] * array.strides[axis];
      index[axis] = 0;
      ++index[axis - 1];
    }
  }
}

template <class Copy>
void copy_range(const Array& array, size_t offset, size_t byte_count, Copy copy) {
  if (array.contiguous) return copy(array.get_address(offset), 0, byte_count);
  offset += array.slice_offset;
  switch (array.dtype.bytes) {  // a copy of constant size is one instruction
    case 1: return copy_strided<1>(array, offset, byte_count, copy);
    case 2: return copy_strided<2>(array, offset, byte_count, copy);
    case 4: return copy_strided<4>(array, offset, byte_count, copy);
    case 8: return copy_strided<8>(array, offset, byte_count, copy);
    default: return copy_strided<16>(array, offset, byte_count, copy);
  }
}

using Extent = std::pair<const std::byte*, const std::byte*>;

// The address range that a non-empty array spans.
Extent get_bounds(const Array& array) {
  if (array.contiguous) return {array.data, array.data + array.bytes};
  Extent bounds{array.data, array.data + array.dtype.bytes};
  for (size_t axis = 0; axis < array.shape.size(); ++axis) {
    const ssize_t distance = (array.shape[axis] - 1) * array.strides[axis];
    (distance < 0 ? bounds.first : bounds.second) += distance;
  }
  return bounds;
}

// The address range that an array spans, or null pointers if its elements may overlap each other.
Extent get_disjoint_extent(const Array& array) {
  if (array.contiguous) return {array.data, array.data + array.bytes};
  const std::byte* lowest = array.data;
  std::vector<std::pair<ssize_t, ssize_t>> strides_and_counts;
  for (size_t axis = 0; axis < array.shape.size(); ++axis) {
    const ssize_t steps = array.shape[axis] - 1, stride = array.strides[axis];
    if (stride < 0) lowest += steps * stride;
    if (steps > 0) strides_and_counts.emplace_back(std::abs(stride), steps);
  }
  std::ranges::sort(strides_and_counts);
  ssize_t span_bytes = array.dtype.bytes;
  for (auto [stride, step_count] : strides_and_counts) {
    if (stride < span_bytes) return {};
    span_bytes += stride * step_count;
  }
  return {lowest, lowest + span_bytes};
}

}  // namespace

bool Array::may_share_memory(const Array& other) const {
  if (bytes == 0 || other.bytes == 0) return false;
  const Extent bounds = get_bounds(*this), other_bounds = get_bounds(other);
  return bounds.first < other_bounds.second && other_bounds.first < bounds.second;
}

void Array::read(size_t offset, size_t byte_count, std::byte* destination) const {
  copy_range(*this, offset, byte_count,
             [destination](std::byte* address, size_t range_offset, size_t size) {
               std::memcpy(destination + range_offset, address, size);
             });
}

void Array::write(size_t offset, size_t byte_count, const std::byte* source) const {
  if (non_temporal) return copy_non_temporal(get_address(offset), source, byte_count);
  copy_range(*this, offset, byte_count,
             [source](std::byte* address, size_t range_offset, size_t size) {
               std::memcpy(address, source + range_offset, size);
             });
}

Payload::Payload(std::span<Array> arrays) : arrays_(arrays) {
  for (Array& array : arrays) {
    array.stream_offset = round_up(bytes_, kElementAlignment);
    bytes_ = array.stream_offset + array.bytes;
  }
}

uint64_t Payload::hash_shapes(bool ragged) const {
  Fingerprint hash;
  for (const Array& array : arrays_) {
    hash.add(array.shape.size() << 16 | uint64_t(array.dtype.kind) << 8 | array.dtype.bytes);
    for (size_t axis = ragged; axis < array.shape.size(); ++axis) hash.add(array.shape[axis]);
  }
  return hash;
}

uint64_t Payload::hash_strides() const {
  Fingerprint hash;
  for (const Array& array : arrays_)
    for (size_t axis = 0; axis < array.shape.size(); ++axis)
      if (array.bytes > 0 && array.shape[axis] > 1) hash.add(array.strides[axis]);
  return hash;
}

std::vector<Array> Payload::flatten_in_memory_order() const {
  if (std::ranges::all_of(arrays_, &Array::contiguous)) return {};
  std::vector<Array> flat_arrays(arrays_.begin(), arrays_.end());
  for (Array& array : flat_arrays) {
    if (get_disjoint_extent(array) != Extent(array.data, array.data + array.bytes)) return {};
    array.contiguous = true;
  }
  return flat_arrays;
}

bool Payload::may_overlap() const {
  if (arrays_.size() == 1 && arrays_[0].contiguous) return false;
  std::vector<Extent> extents;
  extents.reserve(arrays_.size());
  for (const Array& array : arrays_) {
    if (array.bytes == 0) continue;
    if (!extents.emplace_back(get_disjoint_extent(array)).first) return true;
  }
  std::ranges::sort(extents);
  const auto intersects = [](Extent a, Extent b) { return b.first < a.second; };
  return std::ranges::adjacent_find(extents, intersects) != extents.end();
}

}  // namespace nbdist
