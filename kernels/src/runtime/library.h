// Chooses and opens the kernel library of an instruction set.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "abi.h"

namespace lodserve {

// The instruction sets that this CPU can run, best first.
std::vector<std::string> supported_isas();

// Later lookups use the library at `path`. Earlier ones stay valid: no library is ever closed.
void open_library(const std::string& path);

const Kernel& find_kernel(std::string_view name);

}  // namespace lodserve
