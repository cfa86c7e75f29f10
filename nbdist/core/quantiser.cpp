#include "quantiser.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

// The compiler vectorises these loops once per instruction set, and the loader selects a version.
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

namespace nbdist {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// In a chunk with non-finite values, these use the last three codes.
constexpr float kNonFiniteValues[] = {-kInfinity, kInfinity,
                                      std::numeric_limits<float>::quiet_NaN()};

// The header of a quantised chunk: the range of its finite values.
struct Range {
  float low, high;
  int32_t max_code;  // the code for `high`

  float step() const { return (high - low) / max_code; }
  // Whether all values are finite, and float arithmetic neither overflows nor underflows.
  bool fits_single_precision() const {
    return max_code == 255 && (low == high || (std::isnormal(step()) && high - low < 1e38f));
  }
};
static_assert(sizeof(Range) == kRangeBytes);

// Converts float bits to an integer sort key, and back. Keys are ordered like the floats, with NaN
// outside the infinities. Unlike floats they can be compared in any order, so loops vectorise.
int32_t convert_sort_key(int32_t bits) { return bits ^ ((bits >> 31) & 0x7fff'ffff); }

VECTORISED Range find_min_max(std::span<const float> values) {
  int32_t low = INT32_MAX, high = INT32_MIN;
  for (float value : values) {
    const int32_t key = convert_sort_key(std::bit_cast<int32_t>(value));
    low = std::min(low, key);
    high = std::max(high, key);
  }
  return {std::bit_cast<float>(convert_sort_key(low)), std::bit_cast<float>(convert_sort_key(high)),
          255};
}

Range find_finite_range(std::span<const float> values) {
  Range range = find_min_max(values);
  if (std::isfinite(range.low) && std::isfinite(range.high)) return range;
  range = {kInfinity, -kInfinity, 252};
  for (float value : values)
    if (std::isfinite(value))
      range = {std::min(range.low, value), std::max(range.high, value), 252};
  return range.low <= range.high ? range : Range{0, 0, 252};
}

VECTORISED void encode_values(const float* __restrict values, uint8_t* __restrict codes,
                              size_t count, float low, float scale) {
  for (size_t i = 0; i < count; ++i) codes[i] = int32_t((values[i] - low) * scale + 0.5f);
}

VECTORISED void decode_values(const uint8_t* __restrict codes, float* __restrict values,
                              size_t count, float low, float step, float weight, bool accumulate) {
  if (accumulate)
    for (size_t i = 0; i < count; ++i) values[i] += (low + codes[i] * step) * weight;
  else
    for (size_t i = 0; i < count; ++i) values[i] = (low + codes[i] * step) * weight;
}

}  // namespace

void quantise(std::span<const float> values, std::span<uint8_t> codes) {
  const Range range = find_finite_range(values);
  std::memcpy(codes.data(), &range, kRangeBytes);
  const double width = double(range.high) - range.low,
               scale = width > 0 ? range.max_code / width : 0;
  uint8_t* code = codes.data() + kRangeBytes;
  if (range.fits_single_precision())
    return encode_values(values.data(), code, values.size(), range.low, scale);
  for (double value : values)
    *code++ = std::isfinite(value) ? int((value - range.low) * scale + 0.5)
              : std::isnan(value)  ? 255
                                   : 253 + (value > 0);
}

void dequantise(std::span<const uint8_t> codes, std::span<float> values, float weight,
                bool accumulate) {
  Range range;
  std::memcpy(&range, codes.data(), kRangeBytes);
  const uint8_t* code = codes.data() + kRangeBytes;
  if (range.fits_single_precision())
    return decode_values(code, values.data(), values.size(), range.low, range.step(), weight,
                         accumulate);
  const double step = (double(range.high) - range.low) / range.max_code;
  for (float& value : values) {
    const int current_code = *code++;
    const float decoded = current_code <= range.max_code
                              ? range.low + current_code * step
                              : kNonFiniteValues[std::max(current_code - 253, 0)];
    value = (accumulate ? value : 0) + decoded * weight;
  }
}

}  // namespace nbdist
