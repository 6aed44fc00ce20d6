// Reads a row of a mask, and says which keys can be skipped.
#pragma once

#include "attention/attention.h"
#include "runtime/vector_math.h"

namespace fxweld::attention {

// A key whose mask is at most this has no weight, if its row has one whose mask is above half of
// it. That holds while scores stay below a quarter of its size.
template <typename T>
constexpr float kHidden = std::is_same_v<T, Half> ? -65504.f : -536870912.f;

typedef int8_t Bytes __attribute__((vector_size(kLanes)));

// Reads any mask as an additive one: a boolean becomes 0 or the fill.
template <typename Element>
struct MaskRow {
  const Element* data;
  int64_t stride;
  float fill;

  C10_ALWAYS_INLINE Floats at(int64_t key, int64_t count) const {
    if constexpr (std::is_same_v<Element, bool>) {
      Ints kept = {};
      if (count == kLanes && stride == 1) {
#if defined(CPU_CAPABILITY_AVX512)
        kept = (Ints)_mm512_cvtepu8_epi32(load_as<__m128i>(data + key));
#elif defined(CPU_CAPABILITY_AVX2)
        kept = (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(data + key)));
#else
        kept = __builtin_convertvector(load_as<Bytes>(data + key), Ints);
#endif
      } else {
        int32_t gathered[kLanes] = {};
        for (int64_t i = 0; i < count; ++i) gathered[i] = load_as<int8_t>(data + (key + i) * stride);
        kept = load_as<Ints>(gathered);
      }
      return kept != 0 ? Floats{} : splat(fill);
    } else {
      return unwrap(widen(data + key * stride, count, stride));
    }
  }

  // Says whether any entry in [begin, end) is above the threshold, or NaN.
  bool exceeds(float threshold, int64_t begin, int64_t end) const {
    if constexpr (std::is_same_v<Element, bool>) {
      if (fill > threshold) return begin < end;
      uint64_t kept = 0;
      for (; stride == 1 && begin + 32 <= end && !kept; begin += 32) {
        FXWELD_UNROLL
        for (int i = 0; i < 32; i += 8) kept |= load_as<uint64_t>(data + begin + i);
      }
      for (; begin < end && !kept; ++begin) kept = load_as<uint8_t>(data + begin * stride);
      return kept;
    } else {
      for (; begin + kPiece <= end; begin += kPiece) {
        Floats found = {};
        FXWELD_UNROLL
        for (int i = 0; i < kPiece; i += kLanes) found = at(begin + i, kLanes) <= threshold ? found : 1.f;
        if (fold(found, larger, kEachLane)[0]) return true;
      }
      for (; begin < end; ++begin) {
        if (!(float(data[begin * stride]) <= threshold)) return true;
      }
      return false;
    }
  }

  static constexpr int kPiece = 64;
};

// Calls `body` with a function from an offset to that row of the mask or the sinks.
template <typename T, typename Body>
auto with_rows(const Scores& scores, float fill, Body body) {
  const auto as = [&]<typename Element>(Element) {
    return body([&scores, fill](int64_t offset) {
      return MaskRow<Element>{static_cast<const Element*>(scores.data) + offset, scores.stride[3], fill};
    });
  };
  if (scores.type == Scores::Boolean) return as(bool{});
  return scores.type == Scores::Float32 ? as(float{}) : as(T{});
}

}  // namespace fxweld::attention
