// The steps that every call of an operator takes. In Python they outlast a small kernel.
#pragma once

#include <nanobind/nanobind.h>

namespace lodserve {

// Adds the functions of compiled.py, which _native.pyi describes.
void bind_plans(nanobind::module_& module);

}  // namespace lodserve
