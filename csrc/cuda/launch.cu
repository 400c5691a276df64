#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <stdexcept>
#include <string>

#include "../out_of_memory.h"
#include "launch.h"
#include "norm.cuh"
#include "norm_backward.cuh"

namespace tk::cuda {
namespace {

// Linking libtorch_cuda would make this library unloadable under a CPU-only torch.
cudaStream_t current_stream(int device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  static const auto getter = reinterpret_cast<Getter>(
      library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr);
  if (!getter) throw std::runtime_error("this build of torch does not expose its CUDA stream");
  void* stream;
  TORCH_ERROR_CODE_CHECK(getter(device, &stream));
  return static_cast<cudaStream_t>(stream);
}

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  // A kernel's code is loaded on its first launch, into memory that torch's cache may have taken.
  if (error == cudaErrorMemoryAllocation) {
    throw_out_of_memory("CUDA out of memory. Tried to launch a norm kernel");
  }
  throw std::runtime_error(std::string("transformer_kernels: ") + cudaGetErrorString(error));
}

class Launcher {
 public:
  explicit Launcher(int device) : guard_(device), stream_(current_stream(device)) {
    // A thread that has only used torch's cached memory may have no context bound yet.
    check(cudaSetDevice(device));
  }

  template <class Args>
  void operator()(void (*kernel)(Args), dim3 grid, dim3 block, const Args& args) const {
    kernel<<<grid, block, 0, stream_>>>(args);
    check(cudaGetLastError());
  }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  cudaStream_t stream_;
};

}  // namespace

void norm(const NormArgs& args, int device) { launch_norm(args, Launcher(device)); }

void norm_backward(const NormBackwardArgs& args, int device) {
  launch_norm_backward(args, Launcher(device));
}

}  // namespace tk::cuda
