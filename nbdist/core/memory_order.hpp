// Elementwise collectives can process elements in any order, provided that all ranks use the same.
#pragma once

#include "payload.hpp"

namespace nbdist {

// Calls `attempt(input, output, metadata)`, which must return false after its first step if
// `metadata` differs between ranks. Transposed and channels-last arrays are first tried as flat
// memory. The fallback is row-major order, with `metadata` 0.
template <class Attempt>
void run_in_fastest_order(const Payload& input, const Payload& output, Attempt attempt) {
  const bool inplace = &input == &output;
  auto input_arrays = input.flatten_in_memory_order();
  bool succeeded;
  if (input_arrays.empty() || input.hash_strides() != output.hash_strides()) {
    succeeded = attempt(input, output, 0);
  } else {
    auto output_arrays = output.flatten_in_memory_order();
    const Payload flat_input(input_arrays), flat_output(output_arrays);
    succeeded = attempt(flat_input, inplace ? flat_input : flat_output, input.hash_strides());
  }
  if (!succeeded) attempt(input, output, 0);
}

}  // namespace nbdist
