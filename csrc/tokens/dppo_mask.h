#pragma once

#include "tokens/objectives.h"

namespace rlk::RLK_ISA {

// A trust region decides without the ratio, so this takes none.
template <class Region>
void mask_block(const Block& block, Parameters parameters, bool* keep_out) {
  TokenBlock tokens(block);
  Region::prepare(tokens, parameters);
  Buffer<int32_t> kept;
  for (int i = 0; i < tokens.end; i += kLanes) {
    const Mask blocked = tokens.usable(i) & Region::term(tokens.token(i), parameters).clipped;
    store(kept.data + i, tokens.live(i) & ~blocked);
  }
  const int length = tokens.length;
  for (int i = 0; i < length; ++i) keep_out[i] = kept.data[i] != 0;
  std::memset(keep_out + length, 0, block.length - length);
}

}  // namespace rlk::RLK_ISA
