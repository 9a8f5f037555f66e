// The top-K divergence, one row a lane, so that each row's sums run from left to right as the reference's do.
#pragma once

#include "simd/exact.h"
#include "vocab/formats.h"

namespace rlk::RLK_ISA {

template <class Format>
RLK_INLINE Floats gather_as(const TopkRows& rows, int64_t first, int count, int64_t column) {
  char packed[kLanes * Format::kSize] = {};
  const char* source = rows.data + (first * rows.row_stride + column * rows.stride) * Format::kSize;
  for (int lane = 0; lane < count; ++lane) {
    std::memcpy(packed + lane * Format::kSize, source + lane * rows.row_stride * Format::kSize, Format::kSize);
  }
  return Format::read_register(packed);
}

inline void topk_divergence_rows(TopkRows logprobs, TopkRows old_logprobs, int64_t n_rows, int64_t k, bool kl,
                                 float* out) {
  typedef double Sums __attribute__((vector_size(8 * kLanes)));
  for (int64_t first = 0; first < n_rows; first += kLanes) {
    const int count = n_rows - first < kLanes ? n_rows - first : kLanes;
    Sums p_sum = {}, q_sum = {}, total = {};
    const auto add_term = [&](Floats p, Floats q, Floats now, Floats old) __attribute__((always_inline)) {
      total += __builtin_convertvector(kl ? keep(q != 0.0f, q * (old - now)) : 0.5f * abs(p - q), Sums);
    };
    for (int64_t column = 0; column < k; ++column) {
      const auto gather = [&](const TopkRows& rows) __attribute__((always_inline)) {
        return with_format(rows.dtype, [&](auto as) { return gather_as<decltype(as)>(rows, first, count, column); });
      };
      const Floats now = gather(logprobs), old = gather(old_logprobs);
      const Floats p = exact_exp(now), q = exact_exp(old);
      p_sum += __builtin_convertvector(p, Sums);
      q_sum += __builtin_convertvector(q, Sums);
      add_term(p, q, now, old);
    }
    const Floats p_rest = at_least(__builtin_convertvector(1.0 - p_sum, Floats), splat(kRestFloor));
    const Floats q_rest = at_least(__builtin_convertvector(1.0 - q_sum, Floats), splat(kRestFloor));
    add_term(p_rest, q_rest, exact_log(p_rest), exact_log(q_rest));
    const Floats result = __builtin_convertvector(total, Floats);
    std::memcpy(out + first, &result, count * sizeof(float));
  }
}

}  // namespace rlk::RLK_ISA
