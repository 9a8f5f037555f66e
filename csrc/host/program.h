// A custom objective's routines, checked once so that the interpreter need not check anything.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <string>
#include <tuple>
#include <vector>

#include "host/batch.h"

namespace rlk {

class Program {
 public:
  // The op's name, its result's slot and its operands' slots.
  using InstructionFields = std::tuple<std::string, int, std::array<int, 3>>;
  // What becomes of the result, the uniform instructions, the others, and the slots of the results and thresholds.
  using RoutineFields = std::tuple<std::string, std::vector<InstructionFields>, std::vector<InstructionFields>,
                                   std::array<int, 4>, std::vector<int>>;

  // Every routine but the last reduces over a sequence. The numbers are the parameters, the constants, and then one
  // for each reduction.
  Program(int n_inputs, int n_parameters, std::vector<double> constants, const std::vector<RoutineFields>& routines)
      : n_inputs_(n_inputs), n_parameters_(n_parameters), constants_(std::move(constants)) {
    require(0 <= n_inputs && n_inputs <= kMaxUserInputs, "a program", "read no more inputs than the kernels take");
    require(!routines.empty() && n_parameters >= 0, "a program", "have a routine");
    const size_t n_numbers = n_parameters + constants_.size() + routines.size() - 1;
    require(n_numbers <= kMaxSteps, "a program", "have no more numbers than the kernels take");
    n_numbers_ = n_numbers;
    for (const RoutineFields& fields : routines) passes_.push_back(checked(fields));
  }
  Program(const Program&) = delete;

  int n_inputs() const { return n_inputs_; }
  const Routine& terms() const { return passes_.back().routine; }

  // The numbers that the routines read: a row for each sequence, or one for all when nothing is reduced.
  struct Numbers {
    std::vector<float> values;
    int64_t stride;

    const float* of(int64_t sequence) const { return values.data() + sequence * stride; }
  };

  Numbers numbers(const Batch& batch, const std::vector<double>& parameters, const TokenKernels& kernels,
                  int threads) const {
    require(parameters.size() == size_t(n_parameters_), "the parameters", "be as many as the program reads");
    const int n_reductions = passes_.size() - 1;
    const int64_t rows = n_reductions ? batch.n_sequences() : 1;
    Numbers numbers{std::vector<float>(rows * n_numbers_), n_reductions ? n_numbers_ : 0};
    for (int64_t row = 0; row < rows; ++row) {
      float* first = numbers.values.data() + row * n_numbers_;
      std::copy(constants_.begin(), constants_.end(), std::copy(parameters.begin(), parameters.end(), first));
    }
    for (int index = 0; index < n_reductions; ++index) {
      const std::vector<double> reduced = reduce(passes_[index], batch, numbers, kernels, threads);
      for (int64_t row = 0; row < rows; ++row) {
        numbers.values[(row + 1) * n_numbers_ - n_reductions + index] = reduced[row];
      }
    }
    return numbers;
  }

 private:
  struct Pass {
    std::string kind;
    std::vector<Instruction> code;
    Routine routine;
  };

  static Op find_op(const std::string& name) {
    // In the order of `Op`.
    static constexpr const char* kNames[] = {
        "add", "sub", "mul", "div", "neg", "abs", "sqrt", "exp", "log", "minimum", "maximum",
        "lt",  "le",  "eq",  "ne",  "and", "or",  "not",  "where",
        "and_not", "product_times", "product_plus", "product_minus", "minus_product",
    };
    const auto found = std::find(std::begin(kNames), std::end(kNames), name);
    require(found != std::end(kNames), "every instruction", "be one that the kernels know");
    return Op(found - kNames);
  }

  Pass checked(const RoutineFields& fields) const {
    const auto& [kind, uniform, body, results, thresholds] = fields;
    require(uniform.size() + body.size() <= kMaxSteps, "a routine", "be no longer than the kernels take");
    Pass pass{kind, {}, {}};
    Routine& routine = pass.routine;
    const int n_columns = column::kSize + n_inputs_;
    routine.n_inputs = n_inputs_;
    routine.n_numbers = n_numbers_;
    routine.n_uniform_instructions = uniform.size();
    routine.n_instructions = uniform.size() + body.size();
    const int first_temporary = n_columns + n_numbers_ + uniform.size();
    routine.n_slots = first_temporary;

    const auto within = [](int slot, int first, int last) {
      require(first <= slot && slot < last, "every instruction", "name slots that it may use");
    };
    const auto read = [&](int slot) {
      within(slot, 0, routine.n_slots);
      if (slot < column::kSize) routine.reads[slot] = true;
    };
    for (const auto& [name, out, operands] : uniform) {
      within(out, n_columns + n_numbers_, first_temporary);
      for (const int operand : operands) within(operand, n_columns, out);
      pass.code.push_back({find_op(name), out, {operands[0], operands[1], operands[2]}});
    }
    for (const auto& [name, out, operands] : body) {
      std::for_each(operands.begin(), operands.end(), read);
      within(out, first_temporary, routine.n_slots + 1);
      routine.n_slots = std::max(routine.n_slots, out + 1);
      pass.code.push_back({find_op(name), out, {operands[0], operands[1], operands[2]}});
    }
    std::for_each(results.begin(), results.end(), read);
    std::copy(results.begin(), results.end(), routine.results);
    require(thresholds.size() <= std::size(routine.thresholds), "a routine", "have at most two thresholds");
    for (const int slot : thresholds) within(slot, n_columns, first_temporary);
    routine.only_compares = !thresholds.empty();
    if (routine.only_compares) routine.thresholds[0] = thresholds.front(), routine.thresholds[1] = thresholds.back();
    routine.code = pass.code.data();  // which stays where it is when the vector is moved
    return pass;
  }

  static std::vector<double> reduce(const Pass& pass, const Batch& batch, const Numbers& numbers,
                                    const TokenKernels& kernels, int threads) {
    const bool maximum = pass.kind == "sequence_max";
    std::vector<std::array<double, summary::kSize>> results(batch.n_blocks());
    batch.for_each_block(threads, [&](int64_t index, const Batch::Span& span, const Block& block) {
      kernels.reduce(block, pass.routine, numbers.of(span.sequence), maximum, results[index].data());
    });
    if (maximum) {
      const auto larger = [](double a, double b) { return (a > b || std::isnan(a) ? a : b) + 0.0; };
      return batch.combine_blocks(results, summary::kValue, -HUGE_VAL, larger);
    }
    std::vector<double> sums = batch.sequence_sums(results, summary::kValue);
    if (pass.kind == "sequence_mean") {
      const std::vector<double> lengths = batch.sequence_sums(results, summary::kTokens);
      for (size_t i = 0; i < sums.size(); ++i) sums[i] /= std::max(lengths[i], 1.0);
    }
    return sums;
  }

  int n_inputs_, n_parameters_, n_numbers_;
  std::vector<double> constants_;
  std::vector<Pass> passes_;
};

}  // namespace rlk
