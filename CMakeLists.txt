# setup.py runs this, with TORCH_DIR (torch's package folder) and, for a CUDA build, CMAKE_CUDA_COMPILER.
# PREBUILT names a library of the ops that was built elsewhere.
cmake_minimum_required(VERSION 3.24)
project(aatmatch LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_SKIP_RPATH ON) # torch is imported first, so its libraries are already loaded.
set(STABLE_ABI_MINOR 10)

# The description of the build. It is also a text inside the library, and so travels with it.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_C NO_EXTRAS csrc/module/module.cpp)
target_include_directories(_C PRIVATE csrc)
if(PREBUILT)
  file(STRINGS ${PREBUILT} facts REGEX "^AATMATCH_[A-Z_]+=")
  if(NOT facts)
    message(FATAL_ERROR "${PREBUILT} is not a libaatmatch.so of this version")
  endif()
  target_compile_definitions(_C PRIVATE ${facts})
  file(COPY_FILE ${PREBUILT} ${CMAKE_BINARY_DIR}/libaatmatch.so)
  return()
endif()

# The ops. They use torch's stable ABI and nothing of Python's, so one binary serves every version of both.
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/*/*.cpp)
list(FILTER cpu_sources EXCLUDE REGEX "/csrc/module/[^/]*$")
add_library(aatmatch MODULE ${cpu_sources})
add_library(options INTERFACE)
target_include_directories(options INTERFACE csrc)
target_include_directories(options SYSTEM INTERFACE ${TORCH_DIR}/include)
math(EXPR stable_abi "(2 << 56) | (${STABLE_ABI_MINOR} << 48)" OUTPUT_FORMAT HEXADECIMAL)
target_compile_definitions(options INTERFACE TORCH_TARGET_VERSION=${stable_abi})
target_link_directories(aatmatch PRIVATE ${TORCH_DIR}/lib)
target_link_libraries(aatmatch PRIVATE options -Wl,--no-as-needed torch torch_cpu -Wl,--as-needed ${CMAKE_DL_LIBS})
# No compiler contracts a * b + c by itself, so every instruction set and the GPU round alike.
target_compile_options(options INTERFACE -O3 -UNDEBUG
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fopenmp-simd;-ffp-contract=off;-fno-math-errno;-fno-trapping-math>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--fmad=false;--expt-relaxed-constexpr;-Xptxas=--warn-on-spills>")

if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/*/*.cu)
  # The convolutions use instructions that only Hopper has, so they are built for it whatever else is asked for.
  file(GLOB hopper_sources CONFIGURE_DEPENDS csrc/conv/*.cu)
  list(REMOVE_ITEM cuda_sources ${hopper_sources})
  add_library(hopper OBJECT ${hopper_sources})
  target_link_libraries(hopper PRIVATE options)
  set_target_properties(hopper PROPERTIES CUDA_ARCHITECTURES 90a-real POSITION_INDEPENDENT_CODE ON)
  target_sources(aatmatch PRIVATE ${cuda_sources} $<TARGET_OBJECTS:hopper>)
  # The static runtime opens the driver at its first call, so the library loads on a machine without one.
  set_target_properties(aatmatch PROPERTIES CUDA_RUNTIME_LIBRARY Static)
endif()

string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
set(facts
  AATMATCH_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  AATMATCH_STABLE_ABI="2.${STABLE_ABI_MINOR}"
  AATMATCH_NVCC="${CMAKE_CUDA_COMPILER_VERSION}"
  AATMATCH_CUDA_ARCHITECTURES="${architectures}")
target_compile_definitions(_C PRIVATE ${facts})
list(JOIN facts "\n" lines)
file(CONFIGURE OUTPUT facts.cpp CONTENT "[[gnu::used]] static const char facts[] = R\"(\n@lines@\n)\";\n")
target_sources(aatmatch PRIVATE ${CMAKE_BINARY_DIR}/facts.cpp)
