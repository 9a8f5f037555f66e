#pragma once

#include <pybind11/pybind11.h>

namespace rlk {

void bind_token_ops(pybind11::module_& module);
void bind_rollout_ops(pybind11::module_& module);
void bind_vocab_ops(pybind11::module_& module);
void bind_tree_ops(pybind11::module_& module);

}  // namespace rlk
