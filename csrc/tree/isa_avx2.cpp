// setup.py adds this unit's flags.
#define RLK_ISA avx2
#define RLK_LANES 8
#include "tree/isa_unit.h"
