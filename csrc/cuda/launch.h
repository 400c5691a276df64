// Launches on torch's current stream of the given device.
#pragma once

#include "../args.h"

namespace tk::cuda {

#ifdef TK_WITH_CUDA
void norm(const NormArgs& args, int device);
void norm_backward(const NormBackwardArgs& args, int device);
#else
// Without nvcc, CUDA tensors are dispatched to Triton and never arrive here.
inline void norm(const NormArgs&, int) { __builtin_trap(); }
inline void norm_backward(const NormBackwardArgs&, int) { __builtin_trap(); }
#endif

}  // namespace tk::cuda
