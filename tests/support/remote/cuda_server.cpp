// Serves the CUDA kernels, with their launch plans, on host fibers.
#include "fibers.h"

#include "cuda/norm.cuh"
#include "cuda/norm_backward.cuh"
#include "server.h"

int main() {
  tk::cpu::Kernels table = {};
  table.norm = [](const tk::NormArgs& args) { tk::cuda::launch_norm(args, fibers::Launch{}); };
  table.norm_backward = [](const tk::NormBackwardArgs& args) {
    tk::cuda::launch_norm_backward(args, fibers::Launch{});
  };
  remote::serve(table);
}
