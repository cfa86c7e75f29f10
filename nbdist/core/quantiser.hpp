// Min-max quantisation to 8 bits. The encoding is the chunk's range, followed by one code per
// value.
#pragma once

#include <cstdint>
#include <span>

namespace nbdist {

inline constexpr size_t kRangeBytes = 12;

// `codes` has kRangeBytes more elements than `values`. Infinities and NaN are preserved.
void quantise(std::span<const float> values, std::span<uint8_t> codes);
// Writes each decoded value times `weight` to `values` or, with `accumulate`, adds it.
void dequantise(std::span<const uint8_t> codes, std::span<float> values, float weight,
                bool accumulate);

}  // namespace nbdist
