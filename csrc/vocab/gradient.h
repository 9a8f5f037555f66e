// The backward pass over one row: the part of the gradient that every logit gets. The host corrects the picked ids.
#pragma once

#include "vocab/formats.h"

namespace rlk::RLK_ISA {

template <class In, class Out, bool kSoftcap>
void gradient_as(LogitRow row, Transform transform, GradientTerms terms, char* out) {
  const Decay decay(transform.inv_temperature);
  const float inv_softcap = transform.inv_softcap;
  const auto gradient = [&](const Group& x) __attribute__((always_inline)) {
    const Group y = softcapped<kSoftcap>(x, inv_softcap), d = decay.below(y, terms.peak);
    const Group factor = each(multiply_add, terms.slope, d, terms.base);
    const auto product = [](Floats weight, Floats factor, Floats y) {
      return kSoftcap ? weight * factor * multiply_add(-y, y, splat(1.0f)) : weight * factor;
    };
    return each(product, decay(d), factor, y);
  };

  int64_t i = 0;
  for (; i + kGroup <= row.length; i += kGroup) {
    prefetch_ahead<In>(row.data + i * In::kSize);
    Out::write(out + i * Out::kSize, gradient(In::read(row.data + i * In::kSize)));
  }
  if (const int64_t rest = row.length - i) {
    write_some<Out>(out + i * Out::kSize, rest, gradient(read_some<In>(row.data + i * In::kSize, rest)));
  }
}

inline void gradient_row(LogitRow row, Transform transform, GradientTerms terms, char* out, DType out_dtype) {
  const auto run = [&](auto in_format, auto out_format) {
    using In = decltype(in_format);
    using Out = decltype(out_format);
    (transform.inv_softcap ? gradient_as<In, Out, true> : gradient_as<In, Out, false>)(row, transform, terms, out);
  };
  const bool has_nan = terms.peak != terms.peak || terms.base != terms.base || terms.slope != terms.slope;
  if (row.dtype == DType::BFloat16 && out_dtype == DType::BFloat16 && !has_nan) {
    return run(InterleavedBFloat16{}, InterleavedBFloat16{});
  }
  with_format(row.dtype, [&](auto in) { with_format(out_dtype, [&](auto to) { run(in, to); }); });
}

}  // namespace rlk::RLK_ISA
