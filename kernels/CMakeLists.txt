cmake_minimum_required(VERSION 3.20)
project(lodserve_kernels LANGUAGES CXX)

option(LODSERVE_WERROR "Treat compiler warnings as errors" OFF)
option(LODSERVE_COVERAGE "Report the coverage of the kernels to a fuzzer; needs GCC" OFF)
set(LODSERVE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # With a later baseline even std::atomic emits instructions that a Raspberry Pi 4 lacks.
  add_compile_options(-march=armv8-a)
  # Boards run 4K, 16K and 64K pages.
  add_link_options(LINKER:-z,max-page-size=65536)
endif()

if(LODSERVE_SANITIZE)
  add_compile_options(-fsanitize=${LODSERVE_SANITIZE} -fno-sanitize-recover=all -g1)
  # These checks make the inlined vector code several times slower to compile. AddressSanitizer
  # still checks every access, through a call.
  add_compile_options(-fno-sanitize=null,object-size,pointer-overflow,vptr
    -fno-sanitize-address-use-after-scope --param=asan-instrumentation-with-call-threshold=0)
  add_link_options(-fsanitize=${LODSERVE_SANITIZE})
endif()

function(install_checked target)
  target_include_directories(${target} PRIVATE src)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow $<$<BOOL:${LODSERVE_WERROR}>:-Werror>)
  install(TARGETS ${target} LIBRARY DESTINATION lodserve_kernels)
endfunction()

file(GLOB runtime_sources CONFIGURE_DEPENDS src/runtime/*.cpp)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${runtime_sources})
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install_checked(_native)

# Each instruction set gets a library of its own, opened only on a CPU that has it. In a shared
# one, the linker could hand the portable kernels an AVX-512 copy of an inline function.
file(GLOB kernel_sources CONFIGURE_DEPENDS src/ops/*.cpp)
if(LODSERVE_COVERAGE)
  set(hook ../tests/fuzz/coverage.cpp)
  set_property(SOURCE ${kernel_sources} src/runtime/field_counter.cpp
    APPEND PROPERTY COMPILE_OPTIONS -fsanitize-coverage=trace-pc)
  set_property(SOURCE ${hook} PROPERTY COMPILE_OPTIONS -fno-sanitize=all)
  list(APPEND kernel_sources ${hook})
  target_sources(_native PRIVATE ${hook})
endif()
function(add_instruction_set name)
  add_library(${name} MODULE src/kernel_table.cpp ${kernel_sources})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME lodserve_${name})
  string(TOUPPER ${name} upper_name)
  target_compile_definitions(${name} PRIVATE LODSERVE_${upper_name})
  # Only simd::fma fuses: identical boxes must get an IoU of exactly 1 on every instruction set.
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_options(${name} PRIVATE LINKER:-Bsymbolic)
  install_checked(${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mtune=skylake)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mtune=skylake-avx512)
endif()
