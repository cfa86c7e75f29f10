// Views that present arrays as one byte stream, on whose ranges the collectives operate.
#pragma once

#include <sys/types.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include "dtype.hpp"

namespace nbdist {

// Arrays start at multiples of the largest element size, so a chunk boundary at such a multiple
// splits no element.
inline constexpr size_t kElementAlignment = 16;

// A non-owning view of a strided array.
struct Array {
  std::byte* data;
  size_t bytes;
  DType dtype;
  bool contiguous;
  std::span<const ssize_t> shape, strides;
  bool non_temporal = false;  // contiguous, write-only, and too large to cache
  size_t slice_offset = 0;    // bytes that a slice skips at the start
  size_t stream_offset = 0;   // set by Payload

  // A 0-d array counts as one row.
  size_t row_count() const { return shape.empty() ? 1 : shape[0]; }
  size_t row_bytes() const {
    size_t total = dtype.bytes;
    for (size_t axis = 1; axis < shape.size(); ++axis) total *= shape[axis];
    return total;
  }
  Array slice(size_t first_row, size_t slice_rows) const {
    Array result = *this;
    result.slice_offset = first_row * row_bytes();
    result.bytes = slice_rows * row_bytes();
    return result;
  }
  // Valid only if the array is contiguous.
  std::byte* get_address(size_t offset) const { return data + slice_offset + offset; }

  // Whether the address ranges that the two arrays span intersect.
  bool may_share_memory(const Array& other) const;

  // `offset` and `byte_count` select a range of bytes in row-major order.
  void read(size_t offset, size_t byte_count, std::byte* destination) const;
  void write(size_t offset, size_t byte_count, const std::byte* source) const;
};

// An incremental hash of the properties of a call that must match across ranks.
class Fingerprint {
 public:
  Fingerprint& add(uint64_t value) {
    hash_ = (hash_ ^ value) * 0x9e37'79b9'7f4a'7c15;
    hash_ ^= hash_ >> 29;
    return *this;
  }
  operator uint64_t() const { return hash_; }

 private:
  uint64_t hash_ = 1;
};

// A zero-copy concatenation of arrays into one byte stream, each array in row-major order.
class Payload {
 public:
  explicit Payload(std::span<Array> arrays);

  std::span<const Array> arrays() const { return arrays_; }
  size_t bytes() const { return bytes_; }
  // Hashes the dtypes and shapes. With `ragged`, the row counts are excluded.
  uint64_t hash_shapes(bool ragged = false) const;
  // False only if no two elements share memory.
  bool may_overlap() const;
  // Contiguous views of the memory that dense arrays, such as transposed ones, occupy. Empty if all
  // arrays are already contiguous, or if any has gaps.
  std::vector<Array> flatten_in_memory_order() const;
  // Equal for two payloads only if their memory orders correspond.
  uint64_t hash_strides() const;

  // Calls `visit(array_index, array_offset, bytes, range_offset)` for every array that intersects a
  // range of the stream. The range may extend past the end.
  template <class Visit>
  void for_each_segment(size_t offset, size_t byte_count, Visit visit) const {
    auto array = std::ranges::partition_point(arrays_, [&](const Array& candidate) {
      return candidate.stream_offset + candidate.bytes <= offset;
    });
    for (; array != arrays_.end() && array->stream_offset < offset + byte_count; ++array) {
      const size_t begin = std::max(offset, array->stream_offset);
      const size_t end = std::min(offset + byte_count, array->stream_offset + array->bytes);
      if (begin < end)
        visit(array - arrays_.begin(), begin - array->stream_offset, end - begin, begin - offset);
    }
  }

  void read(size_t offset, size_t byte_count, std::byte* destination) const {
    for_each_segment(offset, byte_count,
                     [&](size_t index, size_t array_offset, size_t bytes, size_t range_offset) {
                       arrays_[index].read(array_offset, bytes, destination + range_offset);
                     });
  }

  void write(size_t offset, size_t byte_count, const std::byte* source) const {
    for_each_segment(offset, byte_count,
                     [&](size_t index, size_t array_offset, size_t bytes, size_t range_offset) {
                       arrays_[index].write(array_offset, bytes, source + range_offset);
                     });
  }

  // Copies a range to the same range of a contiguous payload of the same sizes.
  void copy_to(const Payload& other, size_t offset, size_t byte_count) const {
    for_each_segment(offset, byte_count,
                     [&](size_t index, size_t array_offset, size_t bytes, size_t) {
                       const Array &source = arrays_[index], &target = other.arrays_[index];
                       if (source.contiguous)
                         target.write(array_offset, bytes, source.get_address(array_offset));
                       else
                         source.read(array_offset, bytes, target.get_address(array_offset));
                     });
  }

 private:
  std::span<Array> arrays_;
  size_t bytes_ = 0;
};

// One payload per rank, each consisting of the arrays `make_array(rank, index)`.
class PerRankPayloads {
 public:
  template <class MakeArray>
  PerRankPayloads(int rank_count, size_t array_count, MakeArray make_array)
      : rank_count_(rank_count), array_count_(array_count) {
    arrays_.reserve(rank_count * array_count);
    for (int rank = 0; rank < rank_count; ++rank)
      for (size_t index = 0; index < array_count; ++index)
        arrays_.push_back(make_array(rank, index));
    payloads_.reserve(rank_count);
    update_layout();
  }
  PerRankPayloads(const PerRankPayloads&) = delete;

  const Payload& operator[](int rank) const { return payloads_[rank]; }

  // Takes effect at the next `update_layout`.
  void replace(int rank, size_t index, Array array) {
    arrays_[rank * array_count_ + index] = array;
  }
  void update_layout() {
    payloads_.clear();
    for (int rank = 0; rank < rank_count_; ++rank)
      payloads_.emplace_back(std::span(arrays_).subspan(rank * array_count_, array_count_));
  }

 private:
  const int rank_count_;
  const size_t array_count_;
  std::vector<Array> arrays_;
  std::vector<Payload> payloads_;
};

}  // namespace nbdist
