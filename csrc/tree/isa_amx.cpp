// setup.py adds this unit's flags.
#define RLK_ISA amx
#define RLK_LANES 16
#define RLK_BFLOAT16_PRODUCTS
#define RLK_TILE_PRODUCTS
#include "tree/isa_unit.h"
