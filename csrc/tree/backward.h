// The gradients that pass between one block of rows and one stripe of the keys that it sees, in five products a tile.
#pragma once

#include "tree/tiles.h"

namespace rlk::RLK_ISA {

class Backward {
 public:
  Backward(const Job& job, Arena& arena)
      : job_(job), width_(round_up(job.width, kProductStep)), value_width_(round_up(job.value_width, kProductStep)),
        key_rows_(arena.matrix(kTileKeys, width_)), value_rows_(arena.matrix(kTileKeys, value_width_)),
        grad_keys_(arena.matrix(kTileKeys, width_)), grad_values_(arena.matrix(kTileKeys, value_width_)),
        scores_(arena.matrix(kTileKeys, kPanelRows)), grad_scores_(arena.matrix(kTileKeys, kPanelRows)),
        keys_(arena, kTileKeys, width_), values_(arena, kTileKeys, value_width_), left_(arena, kTileKeys, kPanelRows),
        transposed_keys_(arena, kTileKeys, width_), right_(arena, kTileKeys, kPanelRows) {
    for (Running& running : running_) {
      running.query = BothWays(arena, width_);
      running.upstream = BothWays(arena, value_width_);
      running.grad_query = arena.matrix(width_, kPanelRows);
    }
  }

  void run(const Gradients& gradients, int kv_head, int64_t index, Stripe stripe) {
    const QueryBlock block(job_, kv_head, index);
    KeyTile tile(job_, block, stripe);
    if (!tile.advance()) return;
    for (int p = 0; p < block.n_panels; ++p) begin(block.panels[p], gradients, running_[p]);
    do {
      load_tile(tile, kv_head);
      for (int p = 0; p < block.n_panels; ++p) {
        tile.for_each_span(block.panels[p], [&](KeySpan span) { attend(block.panels[p], tile, span, running_[p]); });
      }
      tile.add_to(gradients.key, kv_head, job_.width, job_.scale, grad_keys_);
      tile.add_to(gradients.value, kv_head, job_.value_width, 1.0f, grad_values_);
    } while (tile.advance());
    for (int p = 0; p < block.n_panels; ++p) finish(block.panels[p], gradients, running_[p]);
  }

 private:
  // A panel's rows of one tensor, as they lie there and with one column a row.
  struct BothWays {
    Matrix rows, columns;
    Right by_row, by_column;

    BothWays() = default;
    BothWays(Arena& arena, int width)
        : rows(arena.matrix(kPanelRows, width)), columns(arena.matrix(width, kPanelRows)),
          by_row(arena, kPanelRows, width), by_column(arena, width, kPanelRows) {}

    void fetch(const Job& job, const Panel& panel, const States& states, int width, float* faults) {
      panel.fetch(job, states, width, rows, columns, faults);
      by_row.take(rows, panel.n_columns, width);
      by_column.take(columns, round_up(width, kProductStep), panel.n_columns);
    }
  };

  struct Running {
    BothWays query, upstream;
    Matrix grad_query;  // one column a row
    float logsumexp[kPanelRows], delta[kPanelRows];
  };

  void begin(const Panel& panel, const Gradients& gradients, Running& running) {
    float faults[kPanelRows] = {};
    running.query.fetch(job_, panel, job_.query, job_.width, faults);
    running.upstream.fetch(job_, panel, gradients.upstream, job_.value_width, faults);
    clear(running.grad_query, round_up(width_, 4));
    for (int row = 0; row < panel.n_rows; ++row) {
      const int64_t index = panel.index(job_, row);
      const char* output = panel.row_of(job_.output, row);
      running.logsumexp[row] = faults[row] + job_.logsumexp[index];
      running.delta[row] = faults[row] + dot_row(job_.dtype, output, job_.value_width, running.upstream.rows[row]);
      gradients.delta[index] = running.delta[row];
    }
    for (int row = panel.n_rows; row < kPanelRows; ++row) running.logsumexp[row] = running.delta[row] = 0.0f;
  }

  void load_tile(KeyTile& tile, int kv_head) {
    tile.fetch(job_.key, kv_head, job_.width, key_rows_);
    tile.fetch(job_.value, kv_head, job_.value_width, value_rows_);
    keys_.take(key_rows_, tile.n_padded, width_);
    transposed_keys_.take(key_rows_, tile.n_padded, width_);
    values_.take(value_rows_, tile.n_padded, value_width_);
    clear(grad_keys_, tile.n_padded);
    clear(grad_values_, tile.n_padded);
  }

  void attend(const Panel& panel, const KeyTile& tile, KeySpan span, const Running& running) {
    const auto [first, count] = span;
    const int columns = panel.n_columns, rows = round_up(panel.n_rows, kProductStep);
    const BothWays &query = running.query, &upstream = running.upstream;
    multiply<Update::Assign>(keys_.from_row(first), query.by_column.words(), {count, width_, columns}, scores_);
    multiply<Update::Assign>(values_.from_row(first), upstream.by_column.words(), {count, value_width_, columns},
                             grad_scores_);
    for (int row = 0; row < columns; row += kGroup) differentiate(panel, row, tile.keys + first, count, running);

    right_.take(grad_scores_, count, columns);
    multiply<Update::Add>(transposed_keys_.from_depth(first), right_.words(), {width_, count, columns},
                          running.grad_query);
    left_.take(grad_scores_, count, rows);
    multiply<Update::Add>(left_.from_row(0), query.by_row.words(), {count, rows, width_}, grad_keys_.from(first));
    left_.take(scores_, count, rows);
    multiply<Update::Add>(left_.from_row(0), upstream.by_row.words(), {count, rows, value_width_},
                          grad_values_.from(first));
  }

  // For one group of rows, turns the products into weights, and the weights' gradients into those of the scaled
  // products. The mask comes last, so that a hidden pair passes on no NaN.
  void differentiate(const Panel& panel, int row, const Key* keys, int count, const Running& running) const {
    const Matrix scores = scores_.from(0, row), gradients = grad_scores_.from(0, row);
    const float gain = product_gain(job_), softcap = job_.softcap;
    const Group logsumexp = load_group(running.logsumexp + row), delta = load_group(running.delta + row);
    const Decay decay(1.0);
    for (int i = 0; i < count; ++i) {
      Group logits = each(multiply_add, load_group(scores[i]), gain, keys[i].fault);
      Group gradient = each([](Floats x, Floats delta) { return x - delta; }, load_group(gradients[i]), delta);
      if (softcap) {
        const Group tanh = fast_tanh(logits);
        logits = each(times, tanh, softcap);
        gradient = each([](Floats x, Floats tanh) { return x * (1.0f - tanh * tanh); }, gradient, tanh);
      }
      const Group weight = decay(decay.below(logits, logsumexp));
      store_group(scores[i], panel.masked(weight, row, keys[i], job_.window, 0.0f));
      store_group(gradients[i], panel.masked(each(times, gradient, weight), row, keys[i], job_.window, 0.0f));
    }
  }

  void finish(const Panel& panel, const Gradients& gradients, const Running& running) {
    const Matrix rows = running.query.rows;  // no longer needed
    transpose(running.grad_query, job_.width, panel.n_rows, rows);
    for (int row = 0; row < panel.n_rows; ++row) {
      add_row(rows[row], job_.width, job_.scale, panel.row_of(gradients.query, row));
    }
  }

  const Job& job_;
  const int width_, value_width_;  // as a product takes them
  const Matrix key_rows_, value_rows_, grad_keys_, grad_values_, scores_, grad_scores_;
  Left keys_, values_, left_;
  TransposedLeft transposed_keys_;
  Right right_;
  Running running_[kMostPanels];
};

}  // namespace rlk::RLK_ISA
