cmake_minimum_required(VERSION 3.21)
project(tokenmill LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
include(CheckCXXSourceCompiles)
if(TOKENMILL_SANITIZE)
  set(KEEP_SYMBOLS NOSTRIP)
endif()

# One extension module for each instruction set. In a shared module the linker would be free to give
# every build the widest copy of an inline function, which older processors cannot run.
function(add_kernels isa)
  nanobind_add_module(_${isa} NOMINSIZE ${KEEP_SYMBOLS}
    csrc/attention.cpp csrc/bindings.cpp csrc/ceilings.cpp csrc/conv.cpp csrc/delta_rule.cpp csrc/experts.cpp
    csrc/kv_store.cpp csrc/matmul.cpp csrc/pack.cpp csrc/pool.cpp csrc/program.cpp csrc/rows.cpp csrc/sampler.cpp
    csrc/calibration_bindings.cpp csrc/error_feedback.cpp csrc/input_statistics.cpp)
  target_compile_definitions(_${isa} PRIVATE
    TOKENMILL=tokenmill_${isa} TOKENMILL_MODULE=_${isa} TOKENMILL_SIMD="simd/${isa}.h")
  # Only explicit fused multiply-adds: a row must round the same way in every size of tile.
  target_compile_options(_${isa} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  target_link_libraries(_${isa} PRIVATE Threads::Threads)
  if(TOKENMILL_SANITIZE)
    # For scripts/sanitize.py.
    target_compile_options(_${isa} PRIVATE ${TOKENMILL_SANITIZE} -O1)
    target_link_options(_${isa} PRIVATE ${TOKENMILL_SANITIZE})
  endif()
  install(TARGETS _${isa} LIBRARY DESTINATION tokenmill/backends/cpu)
endfunction()

# Adds a matrix extension's kernels to a module, on Linux, if the toolchain can assemble this sample of them.
function(add_extension isa name sample)
  if(TARGET _${isa} AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    set(CMAKE_REQUIRED_FLAGS "${ARGN}")
    check_cxx_source_compiles("int main() { asm(\"${sample}\"); }" ASSEMBLES_${name})
    if(ASSEMBLES_${name})
      target_sources(_${isa} PRIVATE csrc/${name}.cpp csrc/extension_trial.cpp)
      target_compile_definitions(_${isa} PRIVATE TOKENMILL_EXTENSION)
    endif()
  endif()
endfunction()

add_kernels(portable)
if(TOKENMILL_EMULATE)
  # For scripts/emulate.py: x86 builds for any processor, over a folder with a stand-in <immintrin.h>.
  foreach(isa IN LISTS TOKENMILL_EMULATE)
    add_kernels(${isa} -isystem ${CMAKE_SOURCE_DIR}/tests/emulation -Wno-psabi -O1)
  endforeach()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()
add_extension(avx512 amx "tdpbf16ps %tmm2, %tmm1, %tmm0")
add_extension(neon i8mm "smmla v0.4s, v1.16b, v2.16b" -march=armv8.2-a+i8mm)
