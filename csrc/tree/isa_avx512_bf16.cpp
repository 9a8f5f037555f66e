// setup.py adds this unit's flags.
#define RLK_ISA avx512_bf16
#define RLK_LANES 16
#define RLK_BFLOAT16_PRODUCTS
#include "tree/isa_unit.h"
