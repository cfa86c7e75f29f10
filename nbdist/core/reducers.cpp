#include "reducers.hpp"

#include <cstring>
#include <type_traits>

#include "formats.hpp"

namespace nbdist {
namespace {

using Sources = std::span<const std::byte* const>;
using Targets = std::span<std::byte* const>;

template <Op op, class Values>
Values apply_op(Values a, Values b) {
  if constexpr (op == Op::sum || op == Op::mean) return a + b;
  if constexpr (op == Op::prod) return a * b;
  // A true mask is all ones, which is a NaN. Once `a` is NaN, no comparison replaces it.
  const auto is_nan = b != b;
  const Values extreme = op == Op::min ? (b < a ? b : a) : (b > a ? b : a);
  return (Values)((decltype(is_nan))extreme | is_nan);
}

// Reduces whole blocks of `vector_count` vectors from `offset`, and returns the end offset. A block
// stays in registers, so there is one pass over memory for any number of ranks.
template <class Format, Op op, size_t width, size_t vector_count>
size_t reduce_blocks(Sources sources, Targets targets, size_t offset, size_t bytes) {
  using Converter = typename Format::template Converter<width>;
  using Stored = Vector<typename Format::Stored, width>;
  const auto load_vector = [&](const std::byte* source, size_t index) {
    Stored values;
    std::memcpy(&values, source + offset + index * sizeof values, sizeof values);
    return Converter::widen(values);
  };
  for (; offset + vector_count * sizeof(Stored) <= bytes; offset += vector_count * sizeof(Stored)) {
    Vector<typename Format::Wide, width> total[vector_count];
    for (size_t i = 0; i < vector_count; ++i) total[i] = load_vector(sources[0], i);
    for (const std::byte* source : sources.subspan(1))
      for (size_t i = 0; i < vector_count; ++i)
        total[i] = apply_op<op>(total[i], load_vector(source, i));
    if constexpr (op == Op::mean)
      for (size_t i = 0; i < vector_count; ++i) total[i] /= typename Format::Wide(sources.size());
    for (std::byte* target : targets)
      for (size_t i = 0; i < vector_count; ++i) {
        const Stored result = Converter::narrow(total[i]);
        std::memcpy(target + offset + i * sizeof result, &result, sizeof result);
      }
  }
  return offset;
}

template <class Format, Op op, size_t vector_bytes>
void reduce_vectors(Sources sources, Targets targets, size_t bytes) {
  constexpr size_t width = vector_bytes / sizeof(typename Format::Wide);
  size_t offset = reduce_blocks<Format, op, width, 4>(sources, targets, 0, bytes);
  offset = reduce_blocks<Format, op, width, 1>(sources, targets, offset, bytes);
  reduce_blocks<Format, op, 1, 1>(sources, targets, offset, bytes);
}

// The only operator that is not elementwise on the real and imaginary parts.
template <class T>
void multiply_complex(Sources sources, Targets targets, size_t bytes) {
  for (size_t offset = 0; offset < bytes; offset += 2 * sizeof(T)) {
    Vector<T, 2> total, factor;
    std::memcpy(&total, sources[0] + offset, sizeof total);
    for (const std::byte* source : sources.subspan(1)) {
      std::memcpy(&factor, source + offset, sizeof factor);
      total = total[0] * factor + total[1] * Vector<T, 2>{-factor[1], factor[0]};
    }
    for (std::byte* target : targets) std::memcpy(target + offset, &total, sizeof total);
  }
}

// The same code, compiled once for each instruction set.
template <class Format, Op op>
[[gnu::flatten]] void reduce_portable(Sources sources, Targets targets, size_t bytes) {
  reduce_vectors<Format, op, 16>(sources, targets, bytes);
}

#ifdef __x86_64__
template <class Format, Op op>
[[gnu::flatten, gnu::target("avx2,f16c")]] void reduce_avx2(Sources sources, Targets targets,
                                                            size_t bytes) {
  reduce_vectors<Format, op, 32>(sources, targets, bytes);
}

template <class Format, Op op>
[[gnu::flatten, gnu::target("f16c,avx512f,avx512bw,avx512dq,avx512vl")]] void reduce_avx512(
    Sources sources, Targets targets, size_t bytes) {
  reduce_vectors<Format, op, 64>(sources, targets, bytes);
}
#endif

template <class Format, Op op>
Reducer select_fastest_reducer() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    return reduce_avx512<Format, op>;
  if (__builtin_cpu_supports("avx2")) return reduce_avx2<Format, op>;
#endif
  return reduce_portable<Format, op>;
}

template <class Format>
Reducer find_real_reducer(Op op) {
  switch (op) {
    case Op::sum: return select_fastest_reducer<Format, Op::sum>();
    case Op::mean: return select_fastest_reducer<Format, Op::mean>();
    case Op::min: return select_fastest_reducer<Format, Op::min>();
    case Op::max: return select_fastest_reducer<Format, Op::max>();
    case Op::prod: return select_fastest_reducer<Format, Op::prod>();
  }
  return nullptr;
}

template <class T>
Reducer find_complex_reducer(Op op) {
  if (op == Op::prod) return multiply_complex<T>;
  return op == Op::sum || op == Op::mean ? find_real_reducer<NativeFormat<T>>(op) : nullptr;
}

template <class T>
Reducer find_integer_reducer(Op op) {
  using Wrapping = NativeFormat<std::make_unsigned_t<T>>;
  switch (op) {
    case Op::sum: return select_fastest_reducer<Wrapping, Op::sum>();
    case Op::prod: return select_fastest_reducer<Wrapping, Op::prod>();
    case Op::min: return select_fastest_reducer<NativeFormat<T>, Op::min>();
    case Op::max: return select_fastest_reducer<NativeFormat<T>, Op::max>();
    default: return nullptr;
  }
}

template <class T>
Reducer find_integer_reducer(bool is_signed, Op op) {
  return is_signed ? find_integer_reducer<T>(op)
                   : find_integer_reducer<std::make_unsigned_t<T>>(op);
}

}  // namespace

Reducer find_reducer(DType dtype, Op op) {
  using enum DType::Kind;
  switch (dtype.kind) {
    case real:
      if (dtype.bytes == 2) return find_real_reducer<Float16>(op);
      return dtype.bytes == 4 ? find_real_reducer<NativeFormat<float>>(op)
                              : find_real_reducer<NativeFormat<double>>(op);
    case bfloat: return find_real_reducer<BFloat16>(op);
    case complex:
      return dtype.bytes == 8 ? find_complex_reducer<float>(op) : find_complex_reducer<double>(op);
    case boolean: return op == Op::sum ? nullptr : find_integer_reducer<uint8_t>(op);
    default:
      const bool is_signed = dtype.kind == signed_integer;
      if (dtype.bytes == 1) return find_integer_reducer<int8_t>(is_signed, op);
      if (dtype.bytes == 2) return find_integer_reducer<int16_t>(is_signed, op);
      if (dtype.bytes == 4) return find_integer_reducer<int32_t>(is_signed, op);
      return find_integer_reducer<int64_t>(is_signed, op);
  }
}

}  // namespace nbdist
