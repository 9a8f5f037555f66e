// Which rows see which keys: a block's panels, the keys that it sees, and the mask between the two.
#pragma once

#include "tree/staging.h"

namespace rlk::RLK_ISA {

struct Key {
  int32_t node, position, end;  // `end` is that of its subtree
  float fault;  // of its key and its value
};

// Each lane of a product holds one row, so that a softmax needs no sum across lanes.
struct Panel {
  int n_rows, n_columns;  // as columns of a product, the rows are rounded up to whole groups
  int32_t first_node, last_node, lowest_position, highest_position;
  int32_t nodes[kPanelRows], positions[kPanelRows], heads[kPanelRows];  // past `n_rows` the last row repeats

  void place(const Job& job, int kv_head, int64_t first_row) {
    const int64_t rows_left = int64_t(job.n_nodes) * job.group - first_row;
    n_rows = rows_left < kPanelRows ? rows_left : kPanelRows;
    n_columns = round_up(n_rows, kGroup);
    int32_t node = first_node = first_row / job.group, member = first_row % job.group;
    lowest_position = highest_position = job.positions[node];
    for (int row = 0; row < kPanelRows; ++row) {
      nodes[row] = last_node = node, positions[row] = job.positions[node], heads[row] = kv_head * job.group + member;
      if (positions[row] < lowest_position) lowest_position = positions[row];
      if (positions[row] > highest_position) highest_position = positions[row];
      if (row + 1 < n_rows && ++member == job.group) member = 0, ++node;
    }
  }

  RLK_INLINE char* row_of(const States& states, int row) const { return address(states, nodes[row], heads[row]); }
  RLK_INLINE int64_t index(const Job& job, int row) const { return int64_t(heads[row]) * job.n_nodes + nodes[row]; }

  RLK_INLINE bool may_see(const Key& key, int32_t window) const {
    return key.node <= last_node && first_node < key.end && lowest_position - key.position < window;
  }

  // `x` holds one group of rows from `row` on. Those that do not see the key get `hidden`.
  RLK_INLINE Group masked(Group x, int row, const Key& key, int32_t window, float hidden) const {
    if (key.node <= first_node && last_node < key.end && highest_position - key.position < window) return x;
    for (int r = 0; r < kGroupRegisters; ++r) {
      const Ints node = load<Ints>(nodes + row + r * kLanes), position = load<Ints>(positions + row + r * kLanes);
      const Mask sees = (key.node <= node) & (node < key.end) & (position - key.position < window);
      x.registers[r] = sees ? x.registers[r] : splat(hidden);
    }
    return x;
  }

  // As `rows`, with zeros past the last one, and as `columns`. Each row's fault is added to its entry of `faults`.
  void fetch(const Job& job, const States& states, int width, Matrix rows, Matrix columns, float* faults) const {
    for (int row = 0; row < n_rows; ++row) faults[row] += fetch_row(job.dtype, row_of(states, row), width, rows[row]);
    clear(rows.from(n_rows), n_columns - n_rows);
    transpose(rows, n_columns, round_up(width, kProductStep), columns);
  }
};

struct QueryBlock {
  int n_panels = 0;
  Panel panels[kMostPanels];

  QueryBlock(const Job& job, int kv_head, int64_t block) {
    const int64_t first_row = block * job.block_rows, n_rows = int64_t(job.n_nodes) * job.group;
    int64_t row = first_row;
    do {
      panels[n_panels++].place(job, kv_head, row);
      row += kPanelRows;
    } while (row < first_row + job.block_rows && row < n_rows);
  }
};

// A run of a tile's keys, in whole steps of a product.
struct KeySpan {
  int first, count;
};

// Walks the keys that a block sees, from its last node back to its first, and from there up that node's path. Nothing
// else is visible: an earlier node whose subtree reaches into the block holds the block's first node too.
class KeyTile {
 public:
  int n_keys = 0, n_padded = 0;  // keys that no row sees fill the last step of a product
  Key keys[kTileKeys];

  KeyTile(const Job& job, const QueryBlock& block, Stripe stripe)
      : job_(job), stripe_(stripe), first_node_(block.panels[0].first_node),
        last_node_(block.panels[block.n_panels - 1].last_node), next_(last_node_), unread_(first_node_) {}

  // False once no key is left.
  bool advance() {
    for (n_keys = 0; n_keys < kTileKeys && next_ >= -job_.n_ancestors;) {
      const Key key = pop();
      if (is_in_a_window(key) && is_in_stripe(key)) keys[n_keys++] = key;
    }
    n_padded = round_up(n_keys, kProductStep);
    for (int i = n_keys; i < n_padded; ++i) keys[i] = {0, 0, 0, 0.0f};
    return n_keys > 0;
  }

  // Calls visit(span) for each run of keys that the panel sees. A short gap costs less than one more product.
  template <class Visitor>
  RLK_INLINE void for_each_span(const Panel& panel, Visitor visit) const {
    constexpr int kShortGap = round_up(8, kProductStep);
    for (int next = 0; next < n_keys;) {
      if (!panel.may_see(keys[next++], job_.window)) continue;
      const int first = (next - 1) / kProductStep * kProductStep;
      for (int i = next; i < n_keys && i < next + kShortGap; ++i) {
        if (panel.may_see(keys[i], job_.window)) next = i + 1;
      }
      next = round_up(next, kProductStep);
      visit(KeySpan{first, next - first});
    }
  }

  void fetch(const KeyStates& states, int kv_head, int width, Matrix target) {
    for_each_row(states, kv_head, width * size_of(job_.dtype), [&](int i, const char* row) {
      keys[i].fault += fetch_row(job_.dtype, row, width, target[i]);
    });
    clear(target.from(n_keys), n_padded - n_keys);
  }

  void add_to(const KeyStates& sums, int kv_head, int width, float gain, Matrix source) const {
    for_each_row(sums, kv_head, width * sizeof(float), [&](int i, char* row) { add_row(source[i], width, gain, row); });
  }

 private:
  // The walk goes backwards and skips the other heads, which a core's own prefetcher does not follow.
  template <class Visitor>
  RLK_INLINE void for_each_row(const KeyStates& states, int kv_head, int bytes, Visitor visit) const {
    constexpr int kAhead = 4;
    for (int i = 0; i < n_keys; ++i) {
      if (i + kAhead < n_keys) prefetch_row(address(job_, states, keys[i + kAhead].node, kv_head), bytes);
      visit(i, address(job_, states, keys[i].node, kv_head));
    }
  }

  RLK_INLINE Key pop() {
    const int32_t node = next_--, n_ancestors = job_.n_ancestors;
    if (node < 0) return {node, node + n_ancestors, int32_t(job_.ancestor_ends[node + n_ancestors]), 0.0f};
    const int32_t position = job_.positions[node];
    if (node <= first_node_) next_ = job_.parents[node] >= 0 ? job_.parents[node] : position - 1 - n_ancestors;
    return {node, position, int32_t(job_.subtree_ends[node]), 0.0f};
  }

  // Up the path, a key has more and more of the block below it. The shallowest of those nodes looks back the furthest.
  RLK_INLINE bool is_in_a_window(const Key& key) {
    if (key.node >= first_node_) return true;
    for (; unread_ <= last_node_ && unread_ < key.end; ++unread_) {
      if (job_.positions[unread_] < lowest_position_) lowest_position_ = job_.positions[unread_];
    }
    if (lowest_position_ - key.position < job_.window) return true;
    if (unread_ > last_node_) next_ = -job_.n_ancestors - 1;
    return false;
  }

  RLK_INLINE bool is_in_stripe(const Key& key) const {
    const int64_t node = key.node < 0 ? -key.node : key.node;
    return stripe_.count == 1 || node * job_.group / job_.block_rows % stripe_.count == stripe_.index;
  }

  const Job& job_;
  const Stripe stripe_;
  const int32_t first_node_, last_node_;
  int32_t next_, unread_, lowest_position_ = INT32_MAX;
};

// Turns a product of a query and a key into their logit, or into the argument of its tanh.
RLK_INLINE float product_gain(const Job& job) { return job.softcap ? job.scale / job.softcap : job.scale; }

}  // namespace rlk::RLK_ISA
