// aatmatch_fast._C: how the ops library beside it was built.
#include <pybind11/pybind11.h>

#include "common/clones.h"

PYBIND11_MODULE(_C, m) {
  m.doc() = "How the native library was built.";
  m.attr("compiler") = AATMATCH_COMPILER;
  m.attr("stable_abi") = AATMATCH_STABLE_ABI;
  m.attr("nvcc") = AATMATCH_NVCC;
  m.attr("cuda_architectures") = AATMATCH_CUDA_ARCHITECTURES;
  m.def("instruction_set", &aatmatch::instruction_set, "The version of the CPU kernels that runs here.");
}
