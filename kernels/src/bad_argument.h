// For a kernel that checks its inputs' values itself, so that one plan serves all of them.
#pragma once

#include <string>

namespace lodserve {

// Python gets it as an InvalidArgumentError.
struct __attribute__((visibility("default"))) BadArgument {
  std::string message;
};

}  // namespace lodserve
