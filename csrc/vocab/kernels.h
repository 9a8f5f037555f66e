// The vocabulary kernels as host code sees them. VocabBackend in backends/vocab_interface.py defines the terms.
#pragma once

#include <cstdint>

#include "dtype.h"

namespace rlk {

// These mirror backends/vocab_interface.py.
constexpr int64_t kIgnoredId = -100;
constexpr float kRestFloor = 1e-12f;

struct Transform {
  double inv_temperature;
  double inv_softcap;  // 0 without a softcap

  // The constant factor in the gradient of a logit.
  double chain() const { return inv_softcap ? inv_temperature * inv_softcap : inv_temperature; }
};

struct Partial {
  double peak, mass, moment;
};

// Consecutive logits of one row.
struct LogitRow {
  const char* data;
  DType dtype;
  int64_t length;
};

// Away from the picked ids, a logit's gradient is exp(inv_temperature·d)·(base + slope·d)·dy/dx, where d = y − peak.
struct GradientTerms {
  float peak, base, slope;
};

enum class Metric { kKl, kReverseKl, kJsd, kTv };

// A row of `Softmax.constants` in Python.
struct SoftmaxConstants {
  double peak, mass;
  Transform transform;
};

struct SoftmaxRow {
  LogitRow logits;
  const SoftmaxConstants* constants;
};

struct DivergenceSums {
  double values, slopes;
};

struct DivergenceUpstream {
  float gradient, times_slopes;
};

struct TopkRows {
  const char* data;
  DType dtype;
  int64_t row_stride, stride;  // in elements
};

// The rows of `[B, T, width]`, whose values count as rounded to another dtype.
struct Operand {
  const char* data;
  DType dtype, rounding;
  int64_t n_rows, length, width;
  int64_t strides[3];  // in elements
};

struct VocabKernels {
  Partial (*scan)(LogitRow, Transform, bool with_moment);
  // `out` may be the row itself.
  void (*gradient)(LogitRow, Transform, GradientTerms, char* out, DType out_dtype);
  // One logit's y, with the bits that `scan` sees.
  float (*read)(const char* logit, DType, Transform);
  void (*write)(char* out, DType, float value);
  DivergenceSums (*divergence_sums)(const SoftmaxRow& policy, const SoftmaxRow& other, Metric, float beta);
  // `out` may be the policy's row.
  void (*divergence_gradient)(const SoftmaxRow& policy, const SoftmaxRow& other, Metric, float beta, DivergenceUpstream,
                              char* out, DType out_dtype);
  void (*topk_divergence)(TopkRows logprobs, TopkRows old_logprobs, int64_t n_rows, int64_t k, bool kl, float* out);
  // A negative column gives 0.
  void (*gathered_products)(const Operand& hidden, int64_t row, const Operand& weight, const int64_t* columns,
                            int64_t n_columns, float* out);
  // A row whose factor is 0 is not read. With `add`, `out` is float32 and starts the sum.
  void (*weighted_sum)(const Operand& source, const int64_t* rows, const float* factors, int64_t n_terms, bool add,
                       char* out, DType out_dtype);
};

}  // namespace rlk
