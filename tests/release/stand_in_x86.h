// Makes any x86 CPU pass for one with AVX-512 and bfloat16 products, which it computes in plain C++ as Intel's manual
// defines them. It also has AMX if the variable STAND_IN_AMX is set. A tile instruction that would fault aborts.
#pragma once

#include <cpuid.h>
#include <immintrin.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace stand_in {

inline void cpuid(unsigned subleaf, unsigned* eax, unsigned* edx) {
  if (subleaf == 0 && getenv("STAND_IN_AMX")) *edx = 1 << 22 | 1 << 24;
  if (subleaf == 1) *eax = 1 << 5;
}

inline float widen(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline float add_products(float sum, uint32_t a, uint32_t b) {
  return sum + widen(a & 0xffff0000) * widen(b & 0xffff0000) + widen(a << 16) * widen(b << 16);
}

inline __m512 dpbf16(__m512 sums, __m512bh a, __m512bh b) {
  for (int lane = 0; lane < 16; ++lane) sums[lane] = add_products(sums[lane], __v16su(a)[lane], __v16su(b)[lane]);
  return sums;
}

inline thread_local uint8_t config[64];
inline thread_local union {
  uint32_t words[16][16];
  float sums[16][16];
} tiles[8];

inline auto& tile(int index) {
  const int palette = config[0], row_bytes = config[16 + 2 * index], rows = config[48 + index];
  if (palette != 1 || row_bytes != 64 || rows != 16) abort();
  return tiles[index];
}

inline void load_tile(int index, const void* base, int64_t stride) {
  for (int row = 0; row < 16; ++row) memcpy(tile(index).words[row], static_cast<const char*>(base) + row * stride, 64);
}

inline void store_tile(int index, void* base, int64_t stride) {
  for (int row = 0; row < 16; ++row) memcpy(static_cast<char*>(base) + row * stride, tile(index).words[row], 64);
}

inline void multiply_tiles(int out, int left, int right) {
  auto &c = tile(out), &a = tile(left), &b = tile(right);
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 16; ++n) c.sums[m][n] = add_products(c.sums[m][n], a.words[m][k], b.words[k][n]);
    }
  }
}

}  // namespace stand_in

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#define _tile_zero(index) memset(&stand_in::tile(index), 0, sizeof stand_in::tiles[0])
#define _tile_loadd stand_in::load_tile
#define _tile_stored stand_in::store_tile
#define _tile_dpbf16ps stand_in::multiply_tiles
#define _tile_loadconfig(source) memcpy(stand_in::config, source, 64)
#define _tile_storeconfig(target) memcpy(static_cast<void*>(target), stand_in::config, 64)
#define _mm512_dpbf16_ps stand_in::dpbf16
#define __builtin_cpu_supports(feature) true
#define __get_cpuid_count(leaf, subleaf, eax, ebx, ecx, edx) stand_in::cpuid(subleaf, eax, edx)
#define syscall(number, request, feature) (void(request), void(feature), 0)
