// Facts about the build and the processor. No torch header: pybind11's ABI stays apart from
// torch's.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/processor.h"

PYBIND11_MODULE(_facts, m) {
  m.attr("compiler") = __VERSION__;
  m.attr("cuda_architectures") = TK_CUDA_ARCHITECTURES;
  m.attr("cpu_isas") = tk::cpu::supported_isas();
  m.attr("cpu_vendor") = tk::cpu::vendor();
  m.attr("cpu_has_amx") = tk::cpu::has_amx();
}
