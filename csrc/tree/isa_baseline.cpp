// SSE2 on x86, NEON on Arm.
#define RLK_ISA baseline
#define RLK_LANES 4
#include "tree/isa_unit.h"
