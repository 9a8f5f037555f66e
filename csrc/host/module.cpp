#include <pybind11/stl.h>

#include "host/bindings.h"
#include "host/runtime.h"
#include "host/tensor.h"

PYBIND11_MODULE(_C, module) {
  module.doc() = "The C++ kernels of rlkernels. Private: backends/cpu.py is their only caller.";
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& supported : rlk::instruction_sets()) names.push_back(supported.first);
    return names;
  });
  module.def("advise_huge_pages", [](const rlk::Tensor& tensor) {
    rlk::require(tensor.is_contiguous(), "tensor", "be contiguous");
    rlk::advise_huge_pages(tensor.data, tensor.numel() * rlk::size_of(tensor.dtype));
  });
  rlk::bind_token_ops(module);
  rlk::bind_rollout_ops(module);
  rlk::bind_vocab_ops(module);
  rlk::bind_tree_ops(module);
}
