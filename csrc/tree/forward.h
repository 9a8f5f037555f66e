// The output of one block of rows, by a softmax that is rescaled as each tile of keys arrives.
#pragma once

#include "tree/tiles.h"

namespace rlk::RLK_ISA {

class Forward {
 public:
  Forward(const Job& job, Arena& arena)
      : job_(job), width_(round_up(job.width, kProductStep)), value_width_(round_up(job.value_width, kProductStep)),
        key_rows_(arena.matrix(kTileKeys, width_)), value_rows_(arena.matrix(kTileKeys, value_width_)),
        scores_(arena.matrix(kTileKeys, kPanelRows)),
        panel_rows_(arena.matrix(kPanelRows, width_ > value_width_ ? width_ : value_width_)),
        keys_(arena, kTileKeys, width_), values_(arena, kTileKeys, value_width_),
        weights_(arena, kTileKeys, kPanelRows) {
    for (Running& running : running_) {
      running.query_columns = arena.matrix(width_, kPanelRows);
      running.query = Right(arena, width_, kPanelRows);
      running.output = arena.matrix(value_width_, kPanelRows);
    }
  }

  void run(int kv_head, int64_t index) {
    const QueryBlock block(job_, kv_head, index);
    for (int p = 0; p < block.n_panels; ++p) begin(block.panels[p], running_[p]);
    for (KeyTile tile(job_, block, {0, 1}); tile.advance();) {
      tile.fetch(job_.key, kv_head, job_.width, key_rows_);
      tile.fetch(job_.value, kv_head, job_.value_width, value_rows_);
      keys_.take(key_rows_, tile.n_padded, width_);
      values_.take(value_rows_, tile.n_padded, value_width_);
      for (int p = 0; p < block.n_panels; ++p) {
        tile.for_each_span(block.panels[p], [&](KeySpan span) { attend(block.panels[p], tile, span, running_[p]); });
      }
    }
    for (int p = 0; p < block.n_panels; ++p) finish(block.panels[p], running_[p]);
  }

 private:
  // A panel's state, with one column a row.
  struct Running {
    Matrix query_columns, output;
    Right query;
    float peak[kPanelRows], total[kPanelRows];
  };

  void begin(const Panel& panel, Running& running) {
    for (int row = 0; row < kPanelRows; ++row) {
      // The peak stays finite, so that a hidden logit of −inf is always below it.
      const float sink = job_.sinks ? job_.sinks[panel.heads[row]] : -kInfinity;
      running.peak[row] = sink == -kInfinity ? -__FLT_MAX__ : sink;
      running.total[row] = sink != -kInfinity;
    }
    panel.fetch(job_, job_.query, job_.width, panel_rows_, running.query_columns, running.total);
    running.query.take(running.query_columns, width_, panel.n_columns);
    clear(running.output, round_up(value_width_, 4));
  }

  void attend(const Panel& panel, const KeyTile& tile, KeySpan span, Running& running) {
    const auto [first, count] = span;
    const int columns = panel.n_columns;
    float factors[kPanelRows];
    multiply<Update::Assign>(keys_.from_row(first), running.query.words(), {count, width_, columns}, scores_);
    for (int row = 0; row < columns; row += kGroup) weigh(panel, row, tile.keys + first, count, running, factors);
    weights_.take(scores_, count, columns);
    multiply<Update::Rescale>(values_.from_depth(first), weights_.words(), {value_width_, count, columns},
                              running.output, factors);
  }

  // Turns the products of one group of rows into weights below a new peak. `factors` bring earlier sums to that peak.
  void weigh(const Panel& panel, int row, const Key* keys, int count, Running& running, float* factors) const {
    const Matrix scores = scores_.from(0, row);
    const float gain = product_gain(job_), softcap = job_.softcap;
    const Group old_peak = load_group(running.peak + row);
    Group peak = old_peak, total{};
    for (int i = 0; i < count; ++i) {
      Group logits = each(multiply_add, load_group(scores[i]), gain, keys[i].fault);
      if (softcap) logits = each(times, fast_tanh(logits), softcap);
      logits = panel.masked(logits, row, keys[i], job_.window, -kInfinity);
      peak = each(at_least, peak, logits);
      store_group(scores[i], logits);
    }
    const Decay decay(1.0);
    for (int i = 0; i < count; ++i) {
      const Group weight = decay(decay.below(load_group(scores[i]), peak));
      total = each(plus, total, weight);
      store_group(scores[i], weight);
    }
    const Group factor = decay(decay.below(old_peak, peak));
    store_group(factors + row, factor);
    store_group(running.peak + row, peak);
    store_group(running.total + row, each(multiply_add, load_group(running.total + row), factor, total));
  }

  void finish(const Panel& panel, const Running& running) {
    transpose(running.output, job_.value_width, panel.n_rows, panel_rows_);
    for (int row = 0; row < panel.n_rows; ++row) {
      const float total = running.total[row];
      write_row(panel_rows_[row], job_.value_width, 1.0f / total, job_.dtype, panel.row_of(job_.output, row));
      job_.logsumexp[panel.index(job_, row)] = running.peak[row] + __builtin_logf(total);
    }
  }

  const Job& job_;
  const int width_, value_width_;  // as a product takes them
  const Matrix key_rows_, value_rows_, scores_, panel_rows_;
  Left keys_;
  TransposedLeft values_;
  Right weights_;
  Running running_[kMostPanels];
};

}  // namespace rlk::RLK_ISA
