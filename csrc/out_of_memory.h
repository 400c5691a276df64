#pragma once

#include <string>

namespace tk {

// Python sees this as torch.OutOfMemoryError. Tools that search for a batch size also look for
// torch's first words, so `message` starts with "CUDA out of memory." or "CPU out of memory.".
[[noreturn]] void throw_out_of_memory(const std::string& message);

}  // namespace tk
