// The top-K divergence, one row a lane, so that each row's sums run from left to right as the reference's do.
#pragma once

#include "simd/exponentiate.h"
#include "simd/turn.h"
#include "vocab/formats.h"

namespace rlk::RLK_ISA {

// Writes four columns of kLanes rows as four registers.
template <class Element>
RLK_INLINE void turn_four(const Element* rows, int64_t row_stride, Element* out) {
#if defined(RLK_X86) && RLK_LANES == 8
  // Each shuffle turns a square in either half of a register.
  if constexpr (std::is_same_v<Element, float>) {
    const auto row = [&](int i) { return _mm256_loadu2_m128(rows + (i + 4) * row_stride, rows + i * row_stride); };
    const Floats even_left = _mm256_unpacklo_ps(row(0), row(2)), odd_left = _mm256_unpacklo_ps(row(1), row(3));
    const Floats even_right = _mm256_unpackhi_ps(row(0), row(2)), odd_right = _mm256_unpackhi_ps(row(1), row(3));
    store(out, _mm256_unpacklo_ps(even_left, odd_left));
    store(out + kLanes, _mm256_unpackhi_ps(even_left, odd_left));
    store(out + 2 * kLanes, _mm256_unpacklo_ps(even_right, odd_right));
    store(out + 3 * kLanes, _mm256_unpackhi_ps(even_right, odd_right));
    return;
  }
#endif
  for (int row = 0; row < kLanes; row += 4) turn_square(rows + row * row_stride, row_stride, out + row, kLanes);
}

// Writes each column of up to kLanes rows as one register, with zeros for the rows that are missing.
template <class Element>
RLK_INLINE void turn(const Element* rows, int64_t row_stride, int64_t stride, int n_rows, int n_columns, Element* out) {
  if (stride == 1 && n_rows >= kLanes && n_columns >= 4) {
    const int last = n_columns - 4;  // these four may overlap the ones before
    for (int64_t column = 0; column < last; column += 4) turn_four(rows + column, row_stride, out + column * kLanes);
    return turn_four(rows + last, row_stride, out + last * kLanes);
  }
  for (int column = 0; column < n_columns; ++column) {
    for (int row = 0; row < kLanes; ++row) {
      out[column * kLanes + row] = row < n_rows ? rows[row * row_stride + column * stride] : 0;
    }
  }
}

// Some columns of some rows, and their exponentials: a register for each column of the first kLanes rows, and so on.
struct Columns {
  static constexpr int kRows = 32, kMost = kLongestRun / kRows;

  void take(const TopkRows& rows, int64_t first_row, int n_rows, int64_t first_column, int n_columns) {
    const int64_t start = first_row * rows.row_stride + first_column * rows.stride;
    int length = 0;
    for (int row = 0; row < n_rows; row += kLanes, length += n_columns * kLanes) {
      turn_rows(rows, start + row * rows.row_stride, n_rows - row, n_columns, logprobs + length);
    }
    // Meanwhile, prefetch the next rows, as if they had no gaps.
    const int size = size_of(rows.dtype);
    const uintptr_t next = reinterpret_cast<uintptr_t>(rows.data) + (start + kRows * rows.row_stride) * size;
    const auto fetch = [=](int64_t index) { prefetch(next + index * size); };
    range = range_of(logprobs, length);
    if (range == Range::Any) return exponentiate<Range::Any>(logprobs, probabilities, length, fetch);
    exponentiate<Range::WithinPairLimit>(logprobs, probabilities, length, fetch);
  }

  alignas(64) float logprobs[kMost * kRows], probabilities[kMost * kRows];
  Range range;

 private:
  static RLK_INLINE void turn_rows(const TopkRows& rows, int64_t start, int n_rows, int n_columns, float* out) {
    if (rows.dtype == DType::Float32) {
      const float* values = reinterpret_cast<const float*>(rows.data);
      return turn(values + start, rows.row_stride, rows.stride, n_rows, n_columns, out);
    }
    uint16_t bits[kMost * kLanes];
    turn(reinterpret_cast<const uint16_t*>(rows.data) + start, rows.row_stride, rows.stride, n_rows, n_columns, bits);
    for (int i = 0; i < n_columns * kLanes; i += kLanes) {
      store(out + i, rows.dtype == DType::BFloat16 ? load_bfloat16(bits + i) : load_float16(bits + i));
    }
  }
};

// `token_logprobs` writes 0 in a slot that the sampler left empty with −inf.
inline void clear_empty_slots(Columns& now, const Columns& old, int length) {
  for (int i = 0; i < length; i += kLanes) {
    const Mask empty = (load<Floats>(old.logprobs + i) == -kInfinity) & (load<Floats>(now.logprobs + i) == 0.0f);
    store(now.probabilities + i, keep(~empty, load<Floats>(now.probabilities + i)));
  }
}

// A float64 sum in each lane.
class LaneSums {
 public:
  RLK_INLINE void add(Floats x) {
    const auto [low, high] = widened(x);
    add(low, high);
  }
  // Widening straight from memory saves a shuffle.
  RLK_INLINE void add(const float* x) { add(load_widened(x), load_widened(x + kDoubleLanes)); }
  RLK_INLINE Floats total() const { return rounded({low_, high_}); }
  RLK_INLINE Floats rest() const { return at_least(rounded({1.0 - low_, 1.0 - high_}), splat(kRestFloor)); }

 private:
  // On AMD's cores, widening keeps the adders busy and the multipliers free.
  RLK_INLINE void add(Doubles low, Doubles high) {
    low_ = multiply_add_doubles(low, every(1.0), low_);
    high_ = multiply_add_doubles(high, every(1.0), high_);
  }

  Doubles low_{}, high_{};
};

// The divergences of kLanes rows.
template <bool kKl>
class Divergences {
 public:
  RLK_INLINE void add(const Columns& now, const Columns& old, int first, int last) {
    LaneSums p_sum = p_, q_sum = q_, terms = terms_;  // copies, which stay in registers
    for (int64_t i = first; i < last; i += kLanes) {
      const float *p = now.probabilities + i, *q = old.probabilities + i;
      p_sum.add(p);
      q_sum.add(q);
      const Floats log_ratio = load<Floats>(old.logprobs + i) - load<Floats>(now.logprobs + i);
      terms.add(term(load<Floats>(p), load<Floats>(q), log_ratio));
    }
    p_ = p_sum, q_ = q_sum, terms_ = terms;
  }

  RLK_INLINE Floats total() {
    const Floats p = p_.rest(), q = q_.rest();
    Floats logs[] = {p, q};
    if constexpr (kKl) exact_log(logs);
    terms_.add(term(p, q, logs[1] - logs[0]));
    return terms_.total();
  }

 private:
  static RLK_INLINE Floats term(Floats p, Floats q, Floats log_ratio) {
    return kKl ? keep(q != 0.0f, q * log_ratio) : 0.5f * abs(p - q);
  }

  LaneSums p_, q_, terms_;
};

template <bool kKl>
void divergences_as(const TopkRows& logprobs, const TopkRows& old_logprobs, int64_t n_rows, int64_t k, float* out) {
  Columns now, old;
  for (int64_t first = 0; first < n_rows; first += Columns::kRows) {
    const int count = n_rows - first < Columns::kRows ? n_rows - first : Columns::kRows;
    const int n_registers = (count + kLanes - 1) / kLanes;
    Divergences<kKl> sums[Columns::kRows / kLanes];
    for (int64_t column = 0; column < k; column += Columns::kMost) {
      const int n_columns = k - column < Columns::kMost ? k - column : Columns::kMost, length = n_columns * kLanes;
      now.take(logprobs, first, count, column, n_columns);
      old.take(old_logprobs, first, count, column, n_columns);
      if (old.range == Range::Any) clear_empty_slots(now, old, n_registers * length);
      for (int r = 0; r < n_registers; ++r) sums[r].add(now, old, r * length, (r + 1) * length);
    }
    Floats results[Columns::kRows / kLanes];
    for (int r = 0; r < n_registers; ++r) results[r] = sums[r].total();
    std::memcpy(out + first, results, count * sizeof(float));
  }
}

inline void topk_divergence_rows(TopkRows logprobs, TopkRows old_logprobs, int64_t n_rows, int64_t k, bool kl,
                                 float* out) {
  (kl ? divergences_as<true> : divergences_as<false>)(logprobs, old_logprobs, n_rows, k, out);
}

}  // namespace rlk::RLK_ISA
