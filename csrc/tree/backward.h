// The gradients that pass between one block of rows and one stripe of the keys that it sees, in five products a tile.
#pragma once

#include "tree/tiles.h"

namespace rlk::RLK_ISA {

class Backward {
 public:
  Backward(const Job& job, Arena& arena)
      : job_(job), keys_(arena.matrix(kTileKeys, job.width)), values_(arena.matrix(kTileKeys, job.value_width)),
        grad_keys_(arena.matrix(kTileKeys, job.width)), grad_values_(arena.matrix(kTileKeys, job.value_width)),
        weights_(arena.matrix(kTileKeys, kPanelRows)), grad_products_(arena.matrix(kTileKeys, kPanelRows)) {
    for (Running& running : running_) {
      running.query_rows = arena.matrix(kPanelRows, job.width);
      running.upstream_rows = arena.matrix(kPanelRows, job.value_width);
      running.query = arena.matrix(job.width, kPanelRows);
      running.upstream = arena.matrix(job.value_width, kPanelRows);
      running.grad_query = arena.matrix(job.width, kPanelRows);
    }
  }

  void run(const Gradients& gradients, int kv_head, int64_t index, Stripe stripe) {
    const QueryBlock block(job_, kv_head, index);
    KeyTile tile(job_, block, stripe);
    if (!tile.advance()) return;
    for (int p = 0; p < block.n_panels; ++p) begin(block.panels[p], gradients, running_[p]);
    do {
      tile.fetch(job_.key, kv_head, job_.width, keys_);
      tile.fetch(job_.value, kv_head, job_.value_width, values_);
      clear(grad_keys_, tile.n_keys);
      clear(grad_values_, tile.n_keys);
      for (int p = 0; p < block.n_panels; ++p) attend(block.panels[p], tile, running_[p]);
      tile.add_to(gradients.key, kv_head, job_.width, grad_keys_);
      tile.add_to(gradients.value, kv_head, job_.value_width, grad_values_);
    } while (tile.advance());
    for (int p = 0; p < block.n_panels; ++p) finish(block.panels[p], gradients, running_[p]);
  }

 private:
  // A panel's state. The first two are as in the tensors, and the others have one column a row.
  struct Running {
    Matrix query_rows, upstream_rows, query, upstream, grad_query;
    float logsumexp[kPanelRows], delta[kPanelRows];
  };

  void begin(const Panel& panel, const Gradients& gradients, Running& running) {
    panel.fetch(job_, job_.query, job_.width, query_gain(job_), running.query_rows, running.query);
    panel.fetch(job_, gradients.upstream, job_.value_width, 1.0f, running.upstream_rows, running.upstream);
    clear(running.grad_query, job_.width);
    for (int row = 0; row < kPanelRows; ++row) running.logsumexp[row] = running.delta[row] = 0.0f;
    for (int row = 0; row < panel.n_rows; ++row) {
      const int64_t index = panel.index(job_, row);
      running.logsumexp[row] = job_.logsumexp[index];
      running.delta[row] = gradients.delta[index] =
          dot_row(job_.dtype, panel.row_of(job_.output, row), job_.value_width, running.upstream_rows[row]);
    }
  }

  void attend(const Panel& panel, const KeyTile& tile, const Running& running) {
    const auto [first, count] = tile.seen_by(panel);
    if (!count) return;
    const int width = job_.width, value_width = job_.value_width, n_rows = panel.n_rows;
    const Matrix keys = keys_.from(first), values = values_.from(first);
    multiply<Update::Assign>(keys.elements(), running.query, {count, width, kPanelRows}, weights_);
    multiply<Update::Assign>(values.elements(), running.upstream, {count, value_width, kPanelRows}, grad_products_);
    for (int row = 0; row < kPanelRows; row += kGroup) differentiate(panel, row, tile.keys + first, count, running);
    multiply<Update::Add>(keys.transposed(), grad_products_, {width, count, kPanelRows}, running.grad_query);
    multiply<Update::Add>(grad_products_.elements(), running.query_rows, {count, n_rows, width}, grad_keys_.from(first));
    multiply<Update::Add>(weights_.elements(), running.upstream_rows, {count, n_rows, value_width},
                          grad_values_.from(first));
  }

  // For one group of rows, turns the products into weights, and the weights' gradients into those of the products.
  void differentiate(const Panel& panel, int row, const Key* keys, int count, const Running& running) const {
    const Matrix weights = weights_.from(0, row), gradients = grad_products_.from(0, row);
    const float softcap = job_.softcap;
    const Group logsumexp = load_group(running.logsumexp + row), delta = load_group(running.delta + row);
    const Decay decay(1.0);
    for (int i = 0; i < count; ++i) {
      Group logits = load_group(weights[i]);
      Group gradient = each([](Floats x, Floats delta) { return x - delta; }, load_group(gradients[i]), delta);
      if (softcap) {
        const Group tanh = fast_tanh(logits);
        logits = each(times, tanh, softcap);
        gradient = each([](Floats x, Floats t, Floats cap) { return x * cap * (1.0f - t * t); }, gradient, tanh, softcap);
      }
      const Group weight = decay(decay.below(panel.masked(logits, row, keys[i], job_.window, -kInfinity), logsumexp));
      store_group(weights[i], weight);
      store_group(gradients[i], each(times, gradient, weight));
    }
  }

  void finish(const Panel& panel, const Gradients& gradients, const Running& running) {
    const Matrix rows = running.query_rows;  // no longer needed
    transpose(running.grad_query, job_.width, kPanelRows, rows);
    for (int row = 0; row < panel.n_rows; ++row) {
      add_row(rows[row], job_.width, query_gain(job_), panel.row_of(gradients.query, row));
    }
  }

  const Job& job_;
  const Matrix keys_, values_, grad_keys_, grad_values_, weights_, grad_products_;
  Running running_[kMostPanels];
};

}  // namespace rlk::RLK_ISA
