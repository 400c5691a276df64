// Chooses the kernel table when the library loads.
#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "kernels.h"
#include "processor.h"

namespace tk::cpu {

#define TK_DECLARE_TABLE(isa) \
  namespace isa {             \
  extern const Kernels table; \
  }
TK_DECLARE_TABLE(avx2)
TK_DECLARE_TABLE(avx512)
TK_DECLARE_TABLE(avx512_bf16)
TK_DECLARE_TABLE(neon)

namespace {

const Kernels* table_for([[maybe_unused]] const std::string& isa) {
#ifdef __x86_64__
  return isa == "avx2" ? &avx2::table : isa == "avx512" ? &avx512::table : &avx512_bf16::table;
#else
  return &neon::table;
#endif
}

const std::vector<std::string> supported = supported_isas();
std::atomic<const Kernels*> current = supported.empty() ? nullptr : table_for(supported.front());
thread_local const Kernels* interceptor = nullptr;

}  // namespace

const Kernels& kernels() { return interceptor ? *interceptor : selected_kernels(); }

void intercept(const Kernels* table) { interceptor = table; }

const Kernels& selected_kernels() {
  if (!current) throw std::runtime_error("the CPU kernels need a processor with AVX2 or NEON");
  return *current;
}

void select(const char* isa) {
  if (std::find(supported.begin(), supported.end(), isa) == supported.end()) {
    throw std::invalid_argument("isa: this processor does not run " + std::string(isa));
  }
  current = table_for(isa);
}

}  // namespace tk::cpu
