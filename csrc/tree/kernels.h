// Attention on a prefix tree, as rlkernels/backends/tree_interface.py defines it.
//
// A row is one query head at one node. The rows that read one key head are numbered node by node and cut into blocks,
// and a block meets the keys that it sees a tile at a time.
#pragma once

#include "dtype.h"

namespace rlk::tree {

constexpr int kPanelRows = 64;  // the rows of one product
constexpr int kMostPanels = 4;  // in a block; they share the cost of fetching a tile
constexpr int kTileKeys = 96;

// [nodes, heads, width], with dense rows.
struct States {
  char* data;
  int64_t node_stride, head_stride;  // in bytes
};

// Of the row, and of the path that it hangs off. The ancestors count as the nodes −P to −1.
struct KeyStates {
  States row, ancestors;
};

struct Job {
  DType dtype;
  int32_t n_nodes, n_ancestors;
  int group;  // query heads for each key head
  int width, value_width;
  int block_rows;
  States query;
  KeyStates key, value;
  const float* sinks;  // or null
  const int64_t *positions, *parents, *subtree_ends, *ancestor_ends;
  float scale, softcap;  // a softcap of 0 is none
  int32_t window;
  States output;
  float* logsumexp;  // [heads, nodes]
};

struct Gradients {
  States upstream;
  States query;  // this and the next two are float32, and are added to
  KeyStates key, value;
  float* delta;  // [heads, nodes]: upstream · output
};

// The keys whose nodes lie in the blocks `index`, `index + count` and so on.
struct Stripe {
  int index, count;
};

struct Kernels {
  int64_t (*scratch_bytes)(const Job&, bool for_backward);
  void (*forward)(const Job&, int kv_head, int64_t block, char* scratch);
  void (*backward)(const Job&, const Gradients&, int kv_head, int64_t block, Stripe keys, char* scratch);
};

}  // namespace rlk::tree

namespace rlk {

namespace baseline { extern const tree::Kernels kTreeKernels; }
namespace avx2 { extern const tree::Kernels kTreeKernels; }
namespace avx512 { extern const tree::Kernels kTreeKernels; }

// For bfloat16 alone. setup.py builds those that the compiler knows.
namespace avx512_bf16 { extern const tree::Kernels kTreeKernels; }
namespace amx { extern const tree::Kernels kTreeKernels; }
namespace neon_bf16 { extern const tree::Kernels kTreeKernels; }

}  // namespace rlk
