#include "abi.h"

const lodserve::Kernel* lodserve_kernel_table = nullptr;
