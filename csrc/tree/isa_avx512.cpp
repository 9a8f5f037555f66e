// setup.py adds this unit's flags.
#define RLK_ISA avx512
#define RLK_LANES 16
#include "tree/isa_unit.h"
