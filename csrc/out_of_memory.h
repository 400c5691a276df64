#pragma once

#include <exception>
#include <string>

namespace tk {

// Python sees this as torch.OutOfMemoryError. Tools that search for a batch size also look for
// torch's first words, so `message` starts with "CUDA out of memory." or "CPU out of memory.".
[[noreturn]] void throw_out_of_memory(const std::string& message);

// For a call from Python that did not come through torch, which would have done this.
void set_python_error(const std::exception_ptr& failure);

}  // namespace tk
