// The forward pass over one row: its peak, mass and moment, from one read.
#pragma once

#include <type_traits>

#include "vocab/formats.h"

namespace rlk::RLK_ISA {

// A block stays in L1 between its two passes. Its float32 sums have this many lanes on every instruction set, so
// that the width of a register does not change their order; blocks add up in float64.
constexpr int kScanBlock = 1024;
constexpr int kSumLanes = 16;
constexpr int kSumRegisters = kSumLanes / kLanes;
constexpr int kCacheLine = 64;

// Writes y, then −inf up to a whole group, and returns the largest y that is not NaN. The interleaved format needs a
// whole block, and puts its even elements before its odd ones.
template <class Format, bool kSoftcap>
RLK_INLINE float stage_logits(const char* source, int length, float squash, float* y) {
  constexpr bool kInterleaved = std::is_same_v<Format, InterleavedBFloat16>;
  Group peaks = each([](Floats x) { return x; }, -kInfinity);
  int i = 0;
  for (; i + kGroup <= length; i += kGroup) {
    const Group values = squashed<kSoftcap>(Format::read(source + i * Format::kSize), squash);
    for (int r = 0; r < kGroupRegisters; ++r) {
      store(y + (kInterleaved ? i / 2 + r % 2 * kLanes + r / 2 * kScanBlock / 2 : i + r * kLanes), values.registers[r]);
    }
    peaks = each(at_least, peaks, values);
  }
  const Floats* four = peaks.registers;
  float peak = max_lanes(at_least(at_least(four[0], four[1]), at_least(four[2], four[3])));
  if (!kInterleaved && i < length) {
    Float32::write(y + i, squashed<kSoftcap>(read_some<Format>(source + i * Format::kSize, length - i), squash));
    for (; i < length; ++i) peak = y[i] > peak ? y[i] : peak;
    for (; i % kGroup; ++i) y[i] = -kInfinity;
  }
  return peak;
}

template <class Format, bool kSoftcap, bool kMoment>
Partial scan_as(LogitRow row, Transform transform) {
  const Decay decay(transform.gain);
  alignas(kCacheLine) float y[kScanBlock];
  double masses[kSumLanes] = {}, moments[kSumLanes] = {};  // the moments lack their factor of gain until the end
  float peak = -kInfinity;

  for (int64_t start = 0; start < row.length; start += kScanBlock) {
    const char* source = row.data + start * Format::kSize;
    const int length = row.length - start < kScanBlock ? row.length - start : kScanBlock;
    const float block_peak = std::is_same_v<Format, BFloat16> && length == kScanBlock
                                 ? stage_logits<InterleavedBFloat16, kSoftcap>(source, kScanBlock, transform.squash, y)
                                 : stage_logits<Format, kSoftcap>(source, length, transform.squash, y);
    if (block_peak > peak) {
      const double shift = peak == -kInfinity ? 0.0 : double(peak) - block_peak;
      const double scale = __builtin_exp(transform.gain * shift);
      for (int lane = 0; lane < kSumLanes; ++lane) {
        moments[lane] = scale * (moments[lane] + shift * masses[lane]);
        masses[lane] *= scale;
      }
      peak = block_peak;
    }

    const float origin = peak == -kInfinity ? 0.0f : peak;
    Floats mass[kSumRegisters] = {}, moment[kSumRegisters] = {};
    for (int i = 0; i < length; i += kGroup) {
      // The next block arrives while this one is computed.
      for (int byte = 0; byte < kGroup * Format::kSize; byte += kCacheLine) {
        __builtin_prefetch(source + (kScanBlock + i) * Format::kSize + byte);
      }
      const Group d = decay.below(Float32::read(y + i), origin), weights = decay(d);
      for (int r = 0; r < kGroupRegisters; ++r) {
        const int sum = r % kSumRegisters;
        mass[sum] += weights.registers[r];
        if (kMoment) moment[sum] = multiply_add(weights.registers[r], d.registers[r], moment[sum]);
      }
    }
    for (int lane = 0; lane < kSumLanes; ++lane) {
      masses[lane] += mass[lane / kLanes][lane % kLanes];
      moments[lane] += moment[lane / kLanes][lane % kLanes];
    }
  }

  Partial partial{peak, 0.0, 0.0};
  for (int lane = 0; lane < kSumLanes; ++lane) {
    partial.mass += masses[lane];
    partial.moment += transform.gain * moments[lane];
  }
  return partial;
}

inline Partial scan_row(LogitRow row, Transform transform, bool with_moment) {
  return with_format(row.dtype, [&](auto format) {
    using Format = decltype(format);
    // Next to a tanh the moment costs nothing.
    if (transform.squash) return scan_as<Format, true, true>(row, transform);
    return with_moment ? scan_as<Format, false, true>(row, transform) : scan_as<Format, false, false>(row, transform);
  });
}

}  // namespace rlk::RLK_ISA
