// Exact order statistics by radix selection. Non-negative floats order as their bits do, so three counting passes
// find the bits of each wanted value from the top down, with no sort and no copy.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "host/runtime.h"

namespace rlk {

class RadixSelection {
 public:
  struct Keys {
    const uint32_t* data;
    int64_t length;
  };

  RadixSelection(const std::vector<Keys>& arrays, int threads) {
    for (const Keys& keys : arrays) {
      for (int64_t start = 0; start < keys.length; start += kChunk) {
        chunks_.push_back({keys.data + start, std::min(kChunk, keys.length - start)});
      }
    }
    workers_ = std::clamp<int64_t>(chunks_.size() / kChunksPerWorker, 1, std::max(threads, 1));
  }

  // Returns the keys of the given ranks. Infinities mark tokens that do not count, and are passed over.
  std::vector<uint32_t> select(std::vector<int64_t> ranks) const {
    std::vector<uint32_t> found(ranks.size(), 0);
    for (const int shift : {kTopShift, kDigitBits, 0}) {
      std::vector<uint32_t> prefixes = found;
      std::sort(prefixes.begin(), prefixes.end());
      prefixes.erase(std::unique(prefixes.begin(), prefixes.end()), prefixes.end());
      const int bins = shift == kTopShift ? kTopBins : kDigitBins;
      const std::vector<int64_t> counts = shift == kTopShift ? count_top_digits() : count_digits(prefixes, shift);
      for (size_t target = 0; target < ranks.size(); ++target) {
        const int64_t row = std::lower_bound(prefixes.begin(), prefixes.end(), found[target]) - prefixes.begin();
        const int64_t* histogram = counts.data() + row * bins;
        uint32_t digit = 0;
        while (digit + 1 < uint32_t(bins) && ranks[target] >= histogram[digit]) ranks[target] -= histogram[digit++];
        found[target] = found[target] << kDigitBits | digit;
      }
    }
    return found;
  }

 private:
  // A wide first digit (the exponent and five bits more) leaves few keys for the later passes to look at closely.
  static constexpr int kDigitBits = 9, kDigitBins = 1 << kDigitBits;
  static constexpr int kTopShift = 2 * kDigitBits, kTopBins = 1 << (31 - kTopShift);
  static constexpr uint32_t kInfinityBits = 0x7f800000;
  static constexpr int64_t kChunk = 1 << 12, kChunksPerWorker = 8, kRun = 64;

  static uint32_t top_digit(uint32_t key) { return key >> kTopShift & (kTopBins - 1); }

  static bool is_padding(const uint32_t* run) {
    uint32_t differences = 0;
    for (int i = 0; i < kRun; ++i) differences |= run[i] ^ kInfinityBits;
    return differences == 0;
  }

  // Calls visit(keys, length, counts) on runs of keys, with a table for each worker, and adds up the tables.
  template <class Visit>
  std::vector<int64_t> count(int64_t size, Visit visit) const {
    std::vector<int64_t> tables(workers_ * size);
    parallel_for(workers_, 1, workers_, [&](int64_t worker) {
      for (size_t index = worker; index < chunks_.size(); index += workers_) {
        const Keys& chunk = chunks_[index];
        for (int64_t start = 0; start < chunk.length; start += kRun) {
          const int length = std::min(kRun, chunk.length - start);
          if (length == kRun && is_padding(chunk.data + start)) continue;
          visit(chunk.data + start, length, tables.data() + worker * size);
        }
      }
    });
    for (int64_t worker = 1; worker < workers_; ++worker) {
      for (int64_t i = 0; i < size; ++i) tables[i] += tables[worker * size + i];
    }
    tables.resize(size);
    return tables;
  }

  std::vector<int64_t> count_top_digits() const {
    return count(kTopBins, [](const uint32_t* keys, int length, int64_t* counts) {
      for (int i = 0; i < length; ++i) ++counts[top_digit(keys[i])];
    });
  }

  // One histogram of the digit at `shift` for each of the sorted prefixes.
  std::vector<int64_t> count_digits(const std::vector<uint32_t>& prefixes, int shift) const {
    const int prefix_shift = shift + kDigitBits;
    std::vector<uint8_t> wanted(kTopBins);
    for (const uint32_t prefix : prefixes) wanted[top_digit(prefix << prefix_shift)] = 1;
    return count(prefixes.size() * kDigitBins, [&](const uint32_t* keys, int length, int64_t* counts) {
      // Filtering without a branch first spares a misprediction for each match.
      uint32_t candidates[kRun];
      int n_candidates = 0;
      for (int i = 0; i < length; ++i) {
        candidates[n_candidates] = keys[i];
        n_candidates += wanted[top_digit(keys[i])];
      }
      for (int i = 0; i < n_candidates; ++i) {
        const uint32_t prefix = candidates[i] >> prefix_shift;
        const auto row = std::lower_bound(prefixes.begin(), prefixes.end(), prefix);
        if (row == prefixes.end() || *row != prefix) continue;
        ++counts[(row - prefixes.begin()) * kDigitBins + (candidates[i] >> shift & (kDigitBins - 1))];
      }
    });
  }

  std::vector<Keys> chunks_;
  int64_t workers_;
};

}  // namespace rlk
