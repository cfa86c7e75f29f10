// Converts NumPy arrays to payloads through NumPy's C API, a function table that is resolved at
// import. The buffer protocol would cost as much as a small collective.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <vector>

#include "payload.hpp"

namespace nbdist {

void import_numpy();
// The structured dtype that represents bfloat16, which NumPy lacks.
nanobind::object get_bfloat16();

// An array argument of a collective. It keeps the arrays alive and exposes them as a Payload.
class Operand {
 public:
  // `x` is an array, or a list or tuple of arrays. The operand is false for any other object, for
  // an unsupported dtype, and for a read-only array if `writable` is set.
  Operand(nanobind::handle x, bool writable);
  Operand(const Operand&) = delete;

  explicit operator bool() const { return payload_.has_value(); }
  const Payload& payload() const { return *payload_; }
  bool is_sequence() const { return is_sequence_; }

  // Allocates uninitialised arrays with the container type, shapes and memory orders of `x`.
  nanobind::object allocate_like() const;

  // Collects new arrays into the same container type as an operand's `x`.
  class ResultBuilder {
   public:
    explicit ResultBuilder(const Operand& prototype);
    // Appends a contiguous array like array `index`, but with `row_count` rows. Returns its data.
    std::byte* allocate_array(size_t index, size_t row_count);
    void append_array(PyObject* new_array);
    nanobind::object finish();

   private:
    const Operand& prototype_;
    nanobind::object value_;
  };

 private:
  PyObject* get_item(size_t index) const {
    return is_sequence_ ? PyTuple_GET_ITEM(owner_.ptr(), index) : owner_.ptr();
  }

  const bool is_list_, is_sequence_;
  // The array, or a tuple of the arrays: another thread may clear the caller's list.
  const nanobind::object owner_;
  // A single array, the common case, needs no allocation.
  Array single_array_;
  std::vector<Array> sequence_arrays_;
  std::optional<Payload> payload_;
};

}  // namespace nbdist
