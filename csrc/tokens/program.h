// A custom objective as host code hands it to the interpreter. backends/cpu_program.py lays it out.
#pragma once

namespace rlk {

// These mirror objectives/program.py.
constexpr int kMaxSteps = 512;
constexpr int kMaxUserInputs = 8;

enum class Op {
  Add, Sub, Mul, Div, Neg, Abs, Sqrt, Exp, Log, Minimum, Maximum, Lt, Le, Eq, Ne, And, Or, Not, Where,
  AndNot, ProductTimes, ProductPlus, ProductMinus, MinusProduct,  // from backends/cpu_program.py
};

// Instructions name slots. First come the columns: these fields, and then the user's inputs. Next come the uniform
// slots, which have one value for a whole sequence and start with the call's numbers. The rest are temporaries.
namespace column {
enum Field { kLogprob, kOldLogprob, kAdvantage, kLogRatio, kRatio, kProb, kOldProb, kUnclamped, kSize };
}

struct Instruction {
  Op op;
  int out;
  int operands[3];
};

// One pass over the tokens.
struct Routine {
  const Instruction* code;
  int n_uniform_instructions;  // these come first, and run once a block
  int n_instructions;
  int n_inputs, n_numbers;
  int n_slots;
  int results[4];  // the fields of a `Term`, or first the value to reduce
  bool reads[column::kSize];
  bool only_compares;  // it only compares p − q with the two uniform slots below, or with their negatives
  int thresholds[2];
};

}  // namespace rlk
