#include <pybind11/stl.h>

#include "host/bindings.h"
#include "host/runtime.h"

PYBIND11_MODULE(_C, module) {
  module.doc() = "The C++ kernels of rlkernels. Private: backends/cpu.py is their only caller.";
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& supported : rlk::instruction_sets()) names.push_back(supported.first);
    return names;
  });
  rlk::bind_token_ops(module);
  rlk::bind_vocab_ops(module);
}
