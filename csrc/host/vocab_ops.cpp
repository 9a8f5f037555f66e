// The vocabulary ops: checks the tensors, gives rows to torch's threads and does the float64 work of each row.
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <memory>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "host/bindings.h"
#include "host/gathered.h"
#include "host/runtime.h"
#include "host/tensor.h"

namespace rlk {
namespace {

// The fields of `Tile` and `Transform` in Python.
using TileFields = std::tuple<Tensor, Tensor, int64_t>;
using InvTemperature = std::variant<Tensor, double>;  // one for each row, or one for all
using TransformFields = std::tuple<InvTemperature, std::optional<double>>;

constexpr int64_t kLogitsPerGrain = 1 << 16;
constexpr int64_t kRowsPerGrain = 512;

class Transforms {
 public:
  Transforms(const TransformFields& fields, int64_t n_rows) : shared_{0, std::get<1>(fields).value_or(0)} {
    if (const Tensor* inv_temperatures = std::get_if<Tensor>(&std::get<0>(fields))) {
      inv_temperatures_ = inv_temperatures->elements<double>("inv_temperature", DType::Float64, n_rows);
    } else {
      shared_.inv_temperature = std::get<double>(std::get<0>(fields));
    }
  }

  Transform of(int64_t row) const {
    return {inv_temperatures_ ? inv_temperatures_[row] : shared_.inv_temperature, shared_.inv_softcap};
  }
  bool has_softcap() const { return shared_.inv_softcap != 0; }

 private:
  Transform shared_;
  const double* inv_temperatures_ = nullptr;
};

// Logits, or their gradient.
struct Rows {
  Tensor tensor;
  int64_t count, width;

  Rows(const Tensor& source, const char* name) : tensor(source) {
    require_floats(tensor, name);
    require(tensor.ndim == 3 && (tensor.shape[2] <= 1 || tensor.strides[2] == 1 || tensor.numel() == 0), name,
            "have three dimensions and a last stride of 1");
    count = tensor.shape[0] * tensor.shape[1];
    width = tensor.shape[2];
  }

  char* at(int64_t row, int64_t column = 0) const {
    const int64_t start = row / tensor.shape[1] * tensor.strides[0] + row % tensor.shape[1] * tensor.strides[1];
    return tensor.data + (start + column) * size_of(tensor.dtype);
  }
};

int64_t grain_of(const Rows& logits) { return 1 + kLogitsPerGrain / (logits.width + 64); }

struct Ids {
  const int64_t* data;
  int64_t per_row;

  Ids(const Tensor& tensor, int64_t n_rows) {
    require(tensor.ndim == 2 && tensor.shape[1] > 0, "ids", "have the shape [N, 1 + K]");
    per_row = tensor.shape[1];
    data = tensor.elements<int64_t>("ids", DType::Int64, n_rows * per_row);
  }

  const int64_t* of(int64_t row) const { return data + row * per_row; }
  bool is_masked(int64_t row) const { return *of(row) == kIgnoredId; }
};

struct Tile {
  Rows logits;
  Ids ids;
  int64_t offset;

  explicit Tile(const TileFields& fields)
      : logits(std::get<0>(fields), "logits"), ids(std::get<1>(fields), logits.count), offset(std::get<2>(fields)) {
    require(offset >= 0, "offset", "not be negative");
  }

  LogitRow row(int64_t index) const { return {logits.at(index), logits.tensor.dtype, logits.width}; }
  bool holds(int64_t id) const { return id >= offset && id - offset < logits.width; }
  const char* logit(int64_t row, int64_t id) const { return logits.at(row, id - offset); }
  int64_t grain() const { return grain_of(logits); }
};

void scan_logits(const TileFields& tile_fields, const TransformFields& transform_fields, bool with_moment,
                 const Tensor& partial_out, const Tensor& picked_out, const std::string& isa, int threads) {
  const VocabKernels& kernels = kernels_for(isa).vocab;
  const Tile tile(tile_fields);
  const Transforms transforms(transform_fields, tile.logits.count);
  const int64_t n_rows = tile.logits.count, n_ids = tile.ids.per_row;
  Partial* partials = partial_out.elements<Partial>("partial", DType::Float64, 3 * n_rows);
  double* picked = picked_out.elements<double>("picked", DType::Float64, n_rows * n_ids);

  parallel_for(n_rows, tile.grain(), threads, [&](int64_t row) {
    if (tile.ids.is_masked(row)) return;
    const Transform transform = transforms.of(row);
    partials[row] = kernels.scan(tile.row(row), transform, with_moment);
    for (int64_t j = 0; j < n_ids; ++j) {
      const int64_t id = tile.ids.of(row)[j];
      if (!tile.holds(id)) continue;
      picked[row * n_ids + j] = kernels.read(tile.logit(row, id), tile.logits.tensor.dtype, transform);
    }
  });
}

Partial merged(const Partial* partials, int64_t count, int64_t stride, double inv_temperature) {
  Partial total{-INFINITY, 0.0, 0.0};
  for (int64_t i = 0; i < count; ++i) total.peak = std::max(total.peak, partials[i * stride].peak);
  for (int64_t i = 0; i < count; ++i) {
    const Partial& part = partials[i * stride];
    const double shift = part.peak == -INFINITY ? 0.0 : inv_temperature * (part.peak - total.peak);
    const double scale = std::exp(shift);
    total.mass += scale * part.mass;
    total.moment += scale * (part.moment + shift * part.mass);
  }
  return total;
}

void merge_partials(const std::array<Tensor, 3>& inputs, int64_t vocab_size, const InvTemperature& inv_temperatures,
                    const std::array<Tensor, 4>& outputs, int threads) {
  require(inputs[0].ndim == 3, "partials", "have the shape [tiles, N, 3]");
  const int64_t n_tiles = inputs[0].shape[0], n_rows = inputs[0].shape[1];
  const Ids ids(inputs[2], n_rows);
  const Transforms transforms({inv_temperatures, std::nullopt}, n_rows);
  const int64_t n_extra = ids.per_row - 1;
  const Partial* partials = inputs[0].elements<Partial>("partials", DType::Float64, 3 * n_tiles * n_rows);
  const double* picked = inputs[1].elements<double>("picked", DType::Float64, n_rows * ids.per_row);
  float* logprobs = outputs[0].elements<float>("logprobs", DType::Float32, n_rows);
  float* entropy = outputs[1].numel() ? outputs[1].elements<float>("entropy", DType::Float32, n_rows) : nullptr;
  float* extra = outputs[2].elements<float>("extra_logprobs", DType::Float32, n_rows * n_extra);
  Partial* totals = outputs[3].elements<Partial>("totals", DType::Float64, 3 * n_rows);

  parallel_for(n_rows, kRowsPerGrain, threads, [&](int64_t row) {
    const bool live = !ids.is_masked(row);
    const int64_t* row_ids = ids.of(row);
    const double inv_temperature = transforms.of(row).inv_temperature;
    Partial total = live ? merged(partials + row, n_tiles, n_rows, inv_temperature) : Partial{};
    const auto is_outside = [&](int64_t id) { return id != kIgnoredId && (id < 0 || id >= vocab_size); };
    if (live && std::any_of(row_ids, row_ids + ids.per_row, is_outside)) total.mass = NAN;
    totals[row] = total;

    const double log_mass = live ? std::log(total.mass) : 0.0;
    const auto score = [&](int64_t j) {
      if (!live || row_ids[j] == kIgnoredId) return 0.0;
      return inv_temperature * (picked[row * ids.per_row + j] - total.peak) - log_mass;
    };
    logprobs[row] = score(0);
    for (int64_t j = 0; j < n_extra; ++j) extra[row * n_extra + j] = score(1 + j);
    if (entropy) entropy[row] = live ? log_mass - total.moment / total.mass : 0.0;
  });
}

void logits_gradient(const TileFields& tile_fields, const TransformFields& transform_fields,
                     const std::array<Tensor, 3>& per_row, const Tensor& out_tensor, const std::string& isa,
                     int threads) {
  const VocabKernels& kernels = kernels_for(isa).vocab;
  const Tile tile(tile_fields);
  const Transforms transforms(transform_fields, tile.logits.count);
  const Rows out(out_tensor, "out");
  const int64_t n_rows = tile.logits.count;
  require(out.count == n_rows && out.width == tile.logits.width, "out", "have the shape of the logits");
  const int64_t n_ids = per_row[2].ndim == 2 ? per_row[2].shape[1] - 1 : 0;
  require(n_ids >= 1 && n_ids <= tile.ids.per_row, "upstream", "have a column for the entropy, then one an id");
  const Partial* totals = per_row[0].elements<Partial>("totals", DType::Float64, 3 * n_rows);
  const double* picked = per_row[1].elements<double>("picked", DType::Float64, n_rows * tile.ids.per_row);
  const float* upstreams = per_row[2].elements<float>("upstream", DType::Float32, n_rows * (1 + n_ids));
  const DType dtype = out_tensor.dtype;
  if (out_tensor.data != tile.logits.tensor.data && out_tensor.is_contiguous()) {
    advise_huge_pages(out_tensor.data, out_tensor.numel() * size_of(dtype));
  }

  std::vector<double> softcap_slopes(transforms.has_softcap() ? n_rows * n_ids : 0);
  const std::unique_ptr<int64_t[]> sorted_slots(new int64_t[n_rows * n_ids]);
  parallel_for(n_rows, tile.grain(), threads, [&](int64_t row) {
    const float *upstream = upstreams + row * (1 + n_ids), *grad_ids = upstream + 1;
    if (tile.ids.is_masked(row) || std::all_of(upstream, grad_ids + n_ids, [](float g) { return g == 0; })) {
      std::memset(out.at(row), 0, out.width * size_of(dtype));
      return;
    }
    const Transform transform = transforms.of(row);
    const double inv_temperature = transform.inv_temperature, chain = transform.chain();
    const int64_t* ids = tile.ids.of(row);
    const auto [peak, mass, moment] = totals[row];
    double grad_all_ids = 0;
    for (int64_t j = 0; j < n_ids; ++j) grad_all_ids += ids[j] == kIgnoredId ? 0.0f : grad_ids[j];
    const double base = chain * (upstream[0] * moment / mass - grad_all_ids) / mass;
    const double slope = -chain * inv_temperature * upstream[0] / mass;
    // 1 − y² would keep few bits near the cap, so these come from the logits, before the gradient replaces them.
    for (int64_t j = 0; transform.inv_softcap && j < n_ids; ++j) {
      if (!tile.holds(ids[j])) continue;
      const double x = kernels.read(tile.logit(row, ids[j]), tile.logits.tensor.dtype, {inv_temperature, 0});
      softcap_slopes[row * n_ids + j] = std::pow(std::cosh(transform.inv_softcap * x), -2);
    }
    kernels.gradient(tile.row(row), transform, {float(peak), float(base), float(slope)}, out.at(row), dtype);

    // Sorting brings the repeats of an id together, in their order.
    int64_t* const first = sorted_slots.get() + row * n_ids;
    int64_t* last = first;
    for (int64_t j = 0; j < n_ids; ++j) {
      if (tile.holds(ids[j])) *last++ = j;
    }
    std::sort(first, last, [&](int64_t a, int64_t b) { return std::pair(ids[a], a) < std::pair(ids[b], b); });

    // A picked logit's gradient is a difference of near equals when p is near 1, so it is rounded only once.
    for (const int64_t* slot = first; slot != last;) {
      const int64_t j = *slot;
      double grad_this_id = 0;
      for (; slot != last && ids[*slot] == ids[j]; ++slot) grad_this_id += grad_ids[*slot];
      const double y = picked[row * tile.ids.per_row + j], d = y == -INFINITY ? 0.0 : y - peak;
      const double grad_y = chain * grad_this_id + std::exp(inv_temperature * (y - peak)) * (base + slope * d);
      const double grad_logit = transform.inv_softcap ? grad_y * softcap_slopes[row * n_ids + j] : grad_y;
      kernels.write(out.at(row, ids[j] - tile.offset), dtype, grad_logit);
    }
  });
}

// The logits and the constants of the policy, then those of the other.
using SoftmaxFields = std::array<std::array<Tensor, 2>, 2>;

class Softmaxes {
 public:
  explicit Softmaxes(const SoftmaxFields& fields) : logits_{{fields[0][0], "logits"}, {fields[1][0], "other logits"}} {
    require_shape(logits_[1], "other logits");
    for (int side = 0; side < 2; ++side) {
      constants_[side] = fields[side][1].elements<SoftmaxConstants>("constants", DType::Float64, 4 * n_rows());
    }
  }

  void require_shape(const Rows& rows, const char* name) const {
    require(rows.count == n_rows() && rows.width == logits_[0].width, name, "have the shape of the logits");
  }

  int64_t n_rows() const { return logits_[0].count; }
  int64_t grain() const { return grain_of(logits_[0]); }
  SoftmaxRow policy(int64_t row) const { return at(0, row); }
  SoftmaxRow other(int64_t row) const { return at(1, row); }

 private:
  SoftmaxRow at(int side, int64_t row) const {
    const Rows& logits = logits_[side];
    return {{logits.at(row), logits.tensor.dtype, logits.width}, constants_[side] + row};
  }

  Rows logits_[2];
  const SoftmaxConstants* constants_[2];
};

Metric metric_named(const std::string& name) {
  if (name == "kl") return Metric::kKl;
  if (name == "reverse_kl") return Metric::kReverseKl;
  if (name == "jsd") return Metric::kJsd;
  require(name == "tv", "metric", "be kl, reverse_kl, jsd or tv");
  return Metric::kTv;
}

void divergence_sums(const SoftmaxFields& fields, const std::string& metric_name, float beta, const Tensor& sums_out,
                     const std::string& isa, int threads) {
  const auto kernel = kernels_for(isa).vocab.divergence_sums;
  const Softmaxes softmaxes(fields);
  const Metric metric = metric_named(metric_name);
  DivergenceSums* sums = sums_out.elements<DivergenceSums>("sums", DType::Float64, 2 * softmaxes.n_rows());

  parallel_for(softmaxes.n_rows(), softmaxes.grain(), threads, [&](int64_t row) {
    const DivergenceSums part = kernel(softmaxes.policy(row), softmaxes.other(row), metric, beta);
    sums[row].values += part.values;
    sums[row].slopes += part.slopes;
  });
}

void divergence_gradient(const SoftmaxFields& fields, const std::string& metric_name, float beta,
                         const Tensor& upstream_in, const Tensor& out_tensor, const std::string& isa, int threads) {
  const auto kernel = kernels_for(isa).vocab.divergence_gradient;
  const Softmaxes softmaxes(fields);
  const Metric metric = metric_named(metric_name);
  const Rows out(out_tensor, "out");
  softmaxes.require_shape(out, "out");
  const auto* upstream = upstream_in.elements<DivergenceUpstream>("upstream", DType::Float32, 2 * out.count);

  parallel_for(out.count, softmaxes.grain(), threads, [&](int64_t row) {
    if (upstream[row].gradient == 0) {
      std::memset(out.at(row), 0, out.width * size_of(out_tensor.dtype));
    } else {
      kernel(softmaxes.policy(row), softmaxes.other(row), metric, beta, upstream[row], out.at(row), out_tensor.dtype);
    }
  });
}

void topk_divergence(const Tensor& logprobs, const Tensor& old_logprobs, bool kl, const Tensor& out,
                     const std::string& isa, int threads) {
  const auto kernel = kernels_for(isa).vocab.topk_divergence;
  require_floats(logprobs, "logprobs");
  require_floats(old_logprobs, "old_logprobs");
  require(logprobs.ndim == 2 && old_logprobs.ndim == 2 &&
              std::equal(logprobs.shape, logprobs.shape + 2, old_logprobs.shape),
          "logprobs and old_logprobs", "have one shape [N, K]");
  const int64_t n_rows = logprobs.shape[0];
  float* results = out.elements<float>("out", DType::Float32, n_rows);

  parallel_for((n_rows + kRowsPerGrain - 1) / kRowsPerGrain, 1, threads, [&](int64_t group) {
    const int64_t first = group * kRowsPerGrain;
    const auto rows_of = [&](const Tensor& x) {
      return TopkRows{x.data + first * x.strides[0] * size_of(x.dtype), x.dtype, x.strides[0], x.strides[1]};
    };
    kernel(rows_of(logprobs), rows_of(old_logprobs), std::min(kRowsPerGrain, n_rows - first), logprobs.shape[1], kl,
           results + first);
  });
}

}  // namespace

void bind_vocab_ops(pybind11::module_& module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("scan_logits", scan_logits, without_gil);
  module.def("merge_partials", merge_partials, without_gil);
  module.def("logits_gradient", logits_gradient, without_gil);
  module.def("divergence_sums", divergence_sums, without_gil);
  module.def("divergence_gradient", divergence_gradient, without_gil);
  module.def("topk_divergence", topk_divergence, without_gil);
  module.def("gathered_products", gathered_products, without_gil);
  module.def("weighted_sums", weighted_sums, without_gil);
}

}  // namespace rlk
