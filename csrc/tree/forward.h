// The output of one block of rows, by a softmax that is rescaled as each tile of keys arrives.
#pragma once

#include "tree/tiles.h"

namespace rlk::RLK_ISA {

class Forward {
 public:
  Forward(const Job& job, Arena& arena)
      : job_(job), keys_(arena.matrix(kTileKeys, job.width)), values_(arena.matrix(kTileKeys, job.value_width)),
        weights_(arena.matrix(kTileKeys, kPanelRows)),
        rows_(arena.matrix(kPanelRows, job.width > job.value_width ? job.width : job.value_width)) {
    for (Running& running : running_) {
      running.query = arena.matrix(job.width, kPanelRows);
      running.output = arena.matrix(job.value_width, kPanelRows);
    }
  }

  void run(int kv_head, int64_t index) {
    const QueryBlock block(job_, kv_head, index);
    for (int p = 0; p < block.n_panels; ++p) begin(block.panels[p], running_[p]);
    for (KeyTile tile(job_, block, {0, 1}); tile.advance();) {
      tile.fetch(job_.key, kv_head, job_.width, keys_);
      tile.fetch(job_.value, kv_head, job_.value_width, values_);
      contain_bad_values(tile.n_keys);
      for (int p = 0; p < block.n_panels; ++p) attend(block.panels[p], tile, running_[p]);
    }
    for (int p = 0; p < block.n_panels; ++p) finish(block.panels[p], running_[p]);
  }

 private:
  // A panel's state, with one column a row.
  struct Running {
    Matrix query, output;
    float peak[kPanelRows], total[kPanelRows];
  };

  void begin(const Panel& panel, Running& running) {
    panel.fetch(job_, job_.query, job_.width, query_gain(job_), rows_, running.query);
    clear(running.output, job_.value_width);
    for (int row = 0; row < kPanelRows; ++row) {
      // The peak stays finite, so that a hidden logit of −inf is always below it.
      const float sink = job_.sinks ? job_.sinks[panel.heads[row]] : -kInfinity;
      running.peak[row] = sink == -kInfinity ? -__FLT_MAX__ : sink;
      running.total[row] = sink != -kInfinity;
    }
  }

  // A weight of 0 would not hide a value that is not finite. So the fault moves to its key, which the mask does hide.
  void contain_bad_values(int n_keys) {
    for (int i = 0; i < n_keys; ++i) {
      Group zeros{};
      for (int column = 0; column < job_.value_width; column += kGroup) {
        zeros = each(multiply_add, load_group(values_[i] + column), 0.0f, zeros);
      }
      if (any((part(zeros, 0) + part(zeros, 1)) + (part(zeros, 2) + part(zeros, 3)) != 0.0f)) {
        clear(values_.from(i), 1);
        keys_[i][0] = kNaN;
      }
    }
  }

  void attend(const Panel& panel, const KeyTile& tile, Running& running) {
    const auto [first, count] = tile.seen_by(panel);
    if (!count) return;
    float factors[kPanelRows];
    multiply<Update::Assign>(keys_.from(first).elements(), running.query, {count, job_.width, kPanelRows}, weights_);
    for (int row = 0; row < kPanelRows; row += kGroup) weigh(panel, row, tile.keys + first, count, running, factors);
    multiply<Update::Rescale>(values_.from(first).transposed(), weights_, {job_.value_width, count, kPanelRows},
                              running.output, factors);
  }

  // Turns the products of one group of rows into weights below a new peak. `factors` bring earlier sums to that peak.
  void weigh(const Panel& panel, int row, const Key* keys, int count, Running& running, float* factors) const {
    const Matrix weights = weights_.from(0, row);
    const float softcap = job_.softcap;
    const Group old_peak = load_group(running.peak + row);
    Group peak = old_peak, total{};
    for (int i = 0; i < count; ++i) {
      Group logits = load_group(weights[i]);
      if (softcap) logits = each(times, fast_tanh(logits), softcap);
      logits = panel.masked(logits, row, keys[i], job_.window, -kInfinity);
      peak = each(at_least, peak, logits);
      store_group(weights[i], logits);
    }
    const Decay decay(1.0);
    for (int i = 0; i < count; ++i) {
      const Group weight = decay(decay.below(load_group(weights[i]), peak));
      total = each(plus, total, weight);
      store_group(weights[i], weight);
    }
    const Group factor = decay(decay.below(old_peak, peak));
    store_group(factors + row, factor);
    store_group(running.peak + row, peak);
    store_group(running.total + row, each(multiply_add, load_group(running.total + row), factor, total));
  }

  void finish(const Panel& panel, const Running& running) {
    transpose(running.output, job_.value_width, kPanelRows, rows_);
    for (int row = 0; row < panel.n_rows; ++row) {
      write_row(rows_[row], job_.value_width, 1.0f / running.total[row], job_.dtype, panel.row_of(job_.output, row));
      job_.logsumexp[panel.index(job_, row)] = running.peak[row] + __builtin_logf(running.total[row]);
    }
  }

  const Job& job_;
  const Matrix keys_, values_, weights_, rows_;
  Running running_[kMostPanels];
};

}  // namespace rlk::RLK_ISA
