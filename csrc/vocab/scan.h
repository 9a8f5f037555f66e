// The forward pass over one row: its peak, mass and moment, from one read.
#pragma once

#include "vocab/formats.h"

namespace rlk::RLK_ISA {

// A block stays in L1 between its two passes. A float32 sum takes 64 values of it; blocks add up in float64.
constexpr int kSumRegisters = 2;
constexpr int kScanBlock = 64 * kSumRegisters * kLanes;

template <bool kMoment>
class Scan {
 public:
  RLK_INLINE explicit Scan(double inv_temperature) : inv_temperature_(inv_temperature), decay_(inv_temperature) {}

  // Takes `length` values of y, a multiple of kGroup.
  template <class Format>
  RLK_INLINE void add_block(const void* values, int length) {
    const char* block = static_cast<const char*>(values);
    Group largest = each([](Floats x) { return x; }, -kInfinity);
    for (int i = 0; i < length; i += kGroup) largest = each(at_least, largest, Format::read(block + i * Format::kSize));
    raise_peak(largest);

    const float origin = peak_ == -kInfinity ? 0.0f : peak_;
    Floats mass[kSumRegisters] = {}, moment[kSumRegisters] = {};
    for (int i = 0; i < length; i += kGroup) {
      const char* group = block + i * Format::kSize;
      prefetch_ahead<Format>(group);
      const Group d = decay_.below(Format::read(group), origin), weights = decay_(d);
#pragma GCC unroll 4
      for (int r = 0; r < kGroupRegisters; ++r) {
        const int sum = r % kSumRegisters;
        mass[sum] += weights.registers[r];
        if (kMoment) moment[sum] = multiply_add(weights.registers[r], d.registers[r], moment[sum]);
      }
    }
#pragma GCC unroll 2  // or GCC keeps the sums in memory throughout
    for (int sum = 0; sum < kSumRegisters; ++sum) {
      const Widened wide_mass = widened(mass[sum]), wide_moment = widened(moment[sum]);
      masses_ += wide_mass.low + wide_mass.high;
      moments_ += wide_moment.low + wide_moment.high;
    }
  }

  RLK_INLINE Partial partial() const { return {peak_, sum_lanes(masses_), inv_temperature_ * sum_lanes(moments_)}; }

 private:
  RLK_INLINE void raise_peak(const Group& candidates) {
    const Floats* y = candidates.registers;
    const Floats largest = at_least(at_least(y[0], y[1]), at_least(y[2], y[3]));
    if (!any(largest > peak_)) return;
    const float peak = max_lanes(largest);
    if (peak_ != -kInfinity) {
      const double shift = double(peak_) - peak, scale = __builtin_exp(inv_temperature_ * shift);
      moments_ = scale * (moments_ + shift * masses_);
      masses_ *= scale;
    }
    peak_ = peak;
  }

  const double inv_temperature_;
  const Decay decay_;
  float peak_ = -kInfinity;       // the largest y that is not NaN
  Doubles masses_{}, moments_{};  // the moments lack their factor of inv_temperature until the end
};

template <class Format, bool kSoftcap, bool kMoment>
Partial scan_as(LogitRow row, Transform transform) {
  Scan<kMoment> scan(transform.inv_temperature);
  const int64_t whole = row.length / kGroup * kGroup;
  for (int64_t start = 0; start < whole; start += kScanBlock) {
    const int length = whole - start < kScanBlock ? whole - start : kScanBlock;
    const char* block = row.data + start * Format::kSize;
    if constexpr (kSoftcap) {
      alignas(kCacheLine) float y[kScanBlock];
      for (int i = 0; i < length; i += kGroup) {
        prefetch_ahead<Format>(block + i * Format::kSize);
        const Group x = AnyOrder<Format>::read(block + i * Format::kSize);
        Float32::write(y + i, softcapped<true>(x, transform.inv_softcap));
      }
      scan.template add_block<Float32>(y, length);
    } else {
      scan.template add_block<AnyOrder<Format>>(block, length);
    }
  }
  if (const int rest = row.length - whole) {
    // The padding follows the softcap, which would make it finite.
    float y[kGroup];
    const Group x = read_some<Format>(row.data + whole * Format::kSize, rest);
    Float32::write(y, softcapped<kSoftcap>(x, transform.inv_softcap));
    for (int i = rest; i < kGroup; ++i) y[i] = -kInfinity;
    scan.template add_block<Float32>(y, kGroup);
  }
  return scan.partial();
}

inline Partial scan_row(LogitRow row, Transform transform, bool with_moment) {
  return with_format(row.dtype, [&](auto format) {
    using Format = decltype(format);
    // Next to a tanh the moment costs nothing.
    if (transform.inv_softcap) return scan_as<Format, true, true>(row, transform);
    return with_moment ? scan_as<Format, false, true>(row, transform) : scan_as<Format, false, false>(row, transform);
  });
}

}  // namespace rlk::RLK_ISA
