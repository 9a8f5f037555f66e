// setup.py adds this unit's flags.
#define RLK_ISA neon_bf16
#define RLK_LANES 4
#define RLK_BFLOAT16_PRODUCTS
#include "tree/isa_unit.h"
