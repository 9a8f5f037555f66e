// Attention on a prefix tree: checks the tensors, and deals blocks of rows out to the threads.
#include <pybind11/stl.h>

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <tuple>

#include "host/bfloat16_units.h"
#include "host/bindings.h"
#include "host/runtime.h"
#include "host/tensor.h"

namespace rlk {
namespace {

using StateTensors = std::array<Tensor, 5>;  // query, key, value, and the ancestors' key and value
using Links = std::array<Tensor, 4>;  // positions, parents, subtree_ends, ancestor_ends
using Spec = std::tuple<double, std::optional<double>, std::optional<int32_t>>;  // scale, softcap, window

int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

tree::States states(const char* name, const Tensor& tensor, DType dtype, std::array<int64_t, 3> shape) {
  require(tensor.dtype == dtype && tensor.ndim == 3 && std::equal(shape.begin(), shape.end(), tensor.shape) &&
              (tensor.strides[2] == 1 || shape[2] == 1 || !shape[0]),
          name, "have dense rows, with the dtype and shape that the kernel expects");
  return {tensor.data, tensor.strides[0] * size_of(dtype), tensor.strides[1] * size_of(dtype)};
}

const tree::Kernels& tree_kernels_for(const std::string& isa, DType dtype) {
  const tree::Kernels* in_float32 = kernels_for(isa).tree;
  const tree::Kernels* in_bfloat16 = dtype == DType::BFloat16 ? bfloat16_unit_for(isa) : nullptr;
  return in_bfloat16 ? *in_bfloat16 : *in_float32;
}

class Attention {
 public:
  tree::Job job{};
  int kv_heads;

  Attention(const StateTensors& inputs, const std::optional<Tensor>& sinks, const Links& links, const Spec& spec,
            const Tensor& output, const Tensor& logsumexp) {
    const Tensor &query = inputs[0], &value = inputs[2];
    require(query.ndim == 3 && value.ndim == 3, "query and value", "have three dimensions");
    require(query.dtype == DType::Float32 || query.dtype == DType::BFloat16 || query.dtype == DType::Float16, "query",
            "be float32, bfloat16 or float16");
    require(query.shape[0] + links[3].numel() < INT32_MAX, "the tree", "have fewer than 2^31 nodes");
    const int64_t n_heads = query.shape[1];
    require(0 < value.shape[1] && 0 < n_heads && n_heads < 1 << 16 && n_heads % value.shape[1] == 0,
            "the heads of query", "be a multiple of those of value, and fewer than 65,536");
    require(0 < std::min(query.shape[2], value.shape[2]) && std::max(query.shape[2], value.shape[2]) <= 512, "heads",
            "be 1 to 512 wide");
    job.dtype = query.dtype, job.n_nodes = query.shape[0], job.n_ancestors = links[3].numel();
    kv_heads = value.shape[1], job.group = n_heads / kv_heads;
    job.width = query.shape[2], job.value_width = value.shape[2];
    std::tie(job.query, job.key, job.value) = read(inputs, job.dtype);
    job.output = like_output("output", output);
    job.logsumexp = one_a_row("logsumexp", logsumexp);
    job.sinks = sinks ? sinks->elements<float>("sinks", DType::Float32, heads()) : nullptr;
    const auto& [scale, softcap, window] = spec;
    job.scale = scale, job.softcap = softcap.value_or(0), job.window = window.value_or(INT32_MAX);
    read_tree(links);
  }

  int64_t panels_a_head() const { return divide_up(int64_t(job.n_nodes) * job.group, tree::kPanelRows); }

  // Returns the number of blocks of a key head. Larger blocks fetch the keys less often, but where several threads
  // share a head, each needs a few blocks for their loads to even out.
  int64_t cut_into_blocks(int64_t threads_a_head) {
    const int64_t wanted = threads_a_head > 1 ? 4 * threads_a_head : 1;
    const int64_t panels = std::clamp<int64_t>(panels_a_head() / wanted, 1, tree::kMostPanels);
    job.block_rows = panels * tree::kPanelRows;
    return divide_up(panels_a_head(), panels);
  }

  std::tuple<tree::States, tree::KeyStates, tree::KeyStates> read(const StateTensors& tensors, DType dtype) const {
    const auto of_keys = [&](const char* name, const Tensor& row, const Tensor& ancestors, int width) {
      return tree::KeyStates{states(name, row, dtype, {job.n_nodes, kv_heads, width}),
                             states(name, ancestors, dtype, {job.n_ancestors, kv_heads, width})};
    };
    return {states("query", tensors[0], dtype, {job.n_nodes, heads(), job.width}),
            of_keys("key", tensors[1], tensors[3], job.width),
            of_keys("value", tensors[2], tensors[4], job.value_width)};
  }

  tree::States like_output(const char* name, const Tensor& tensor) const {
    return states(name, tensor, job.dtype, {job.n_nodes, heads(), job.value_width});
  }

  float* one_a_row(const char* name, const Tensor& tensor) const {
    return tensor.elements<float>(name, DType::Float32, heads() * job.n_nodes);
  }

 private:
  int64_t heads() const { return int64_t(kv_heads) * job.group; }

  // The kernels follow these links through memory.
  void read_tree(const Links& links) {
    job.positions = links[0].elements<int64_t>("tree.positions", DType::Int64, job.n_nodes);
    job.parents = links[1].elements<int64_t>("tree.parents", DType::Int64, job.n_nodes);
    job.subtree_ends = links[2].elements<int64_t>("tree.subtree_ends", DType::Int64, job.n_nodes);
    job.ancestor_ends = links[3].elements<int64_t>("tree.ancestor_ends", DType::Int64, job.n_ancestors);
    for (int64_t node = 0; node < job.n_nodes; ++node) {
      const int64_t parent = job.parents[node], position = job.positions[node], end = job.subtree_ends[node];
      const bool is_linked = parent < 0 ? 0 <= position && position <= job.n_ancestors
                                        : parent < node && position == job.positions[parent] + 1;
      require(is_linked && node < end && end <= job.n_nodes, "tree", "be as prefix_tree made it; its links disagree");
    }
  }
};

// Threads that each own some scratch memory, and take tasks as they become free.
class Workers {
 public:
  Workers(int64_t n_tasks, int threads, int64_t scratch_bytes)
      : n_tasks_(n_tasks), threads_(threads), count_(std::min<int64_t>(n_tasks, threads)),
        lines_(divide_up(scratch_bytes, sizeof(Line))), scratch_(new Line[count_ * lines_]) {}

  template <class Body>
  void run(Body body) const {
    std::atomic<int64_t> next{0};
    parallel_for(count_, 1, threads_, [&](int64_t worker) {
      for (int64_t task; (task = next++) < n_tasks_;) body(task, reinterpret_cast<char*>(&scratch_[worker * lines_]));
    });
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  const int64_t n_tasks_, threads_, count_, lines_;
  const std::unique_ptr<Line[]> scratch_;
};

void tree_attention(const StateTensors& inputs, const std::optional<Tensor>& sinks, const Links& links,
                    const Spec& spec, const Tensor& output, const Tensor& logsumexp, const std::string& isa,
                    int threads) {
  require(threads > 0, "threads", "be positive");
  Attention attention(inputs, sinks, links, spec, output, logsumexp);
  const tree::Kernels& kernels = tree_kernels_for(isa, attention.job.dtype);
  const int64_t n_blocks = attention.cut_into_blocks(divide_up(threads, attention.kv_heads));
  const Workers workers(attention.kv_heads * n_blocks, threads, kernels.scratch_bytes(attention.job, false));
  // Later blocks tend to see more keys, so they start first.
  workers.run([&](int64_t task, char* scratch) {
    kernels.forward(attention.job, task / n_blocks, n_blocks - 1 - task % n_blocks, scratch);
  });
}

// The fewest stripes whose tasks keep the threads busy for seven eighths of the time.
int count_stripes(int64_t kv_heads, int64_t most, int64_t threads) {
  int stripes = 1;
  while (stripes < most && 8 * kv_heads * stripes < 7 * threads * divide_up(kv_heads * stripes, threads)) ++stripes;
  return stripes;
}

// Key heads share nothing. Where they are too few for the threads, the blocks of each are dealt into stripes, both as
// rows and as keys. In each round every stripe of rows meets another stripe of keys. So no two threads add to one
// gradient, the order of each sum is fixed, and no thread needs a copy of a gradient.
void tree_attention_backward(const StateTensors& inputs, const Links& links, const Spec& spec, const Tensor& output,
                             const Tensor& logsumexp, const Tensor& upstream, const StateTensors& sums,
                             const Tensor& delta, const std::string& isa, int threads) {
  require(threads > 0, "threads", "be positive");
  Attention attention(inputs, std::nullopt, links, spec, output, logsumexp);
  const tree::Kernels& kernels = tree_kernels_for(isa, attention.job.dtype);
  for (const Tensor& sum : sums) require(sum.is_contiguous(), "every gradient", "be contiguous");
  const auto [query, key, value] = attention.read(sums, DType::Float32);
  const tree::Gradients gradients{attention.like_output("upstream", upstream), query, key, value,
                                  attention.one_a_row("delta", delta)};

  const int stripes = count_stripes(attention.kv_heads, attention.panels_a_head(), threads);
  const int64_t n_blocks = attention.cut_into_blocks(stripes);
  const Workers workers(attention.kv_heads * stripes, threads, kernels.scratch_bytes(attention.job, true));
  for (int round = 0; round < stripes; ++round) {
    workers.run([&](int64_t task, char* scratch) {
      const int kv_head = task / stripes, rows = task % stripes;
      for (int64_t block = rows; block < n_blocks; block += stripes) {
        kernels.backward(attention.job, gradients, kv_head, block, {(rows + round) % stripes, stripes}, scratch);
      }
    });
  }
}

}  // namespace

void bind_tree_ops(pybind11::module_& module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("tree_attention", tree_attention, without_gil);
  module.def("tree_attention_backward", tree_attention_backward, without_gil);
}

}  // namespace rlk
