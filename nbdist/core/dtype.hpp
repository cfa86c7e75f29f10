// The element types and reduction operators that the core supports.
#pragma once

#include <cstdint>

namespace nbdist {

// An element type: its kind and its size in bytes.
struct DType {
  enum class Kind : uint8_t { boolean, signed_integer, unsigned_integer, real, bfloat, complex };

  bool operator==(const DType&) const = default;

  Kind kind;
  uint8_t bytes;
};

enum class Op : uint8_t { sum, mean, min, max, prod };

}  // namespace nbdist
