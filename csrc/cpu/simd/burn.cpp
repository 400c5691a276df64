// The processor's arithmetic peak, against which the benchmarks measure the kernels.
#include "entries.h"
#include "gemm.h"

namespace tk::cpu::TK_ISA {
namespace {

// Independent sums, enough to hide the instruction's latency.
constexpr int kChains = kRegisters - 4;

template <bool Paired>
void burn_thread(int64_t steps) {
  volatile float opaque = 0.7371f;
  const Vec x = splat(opaque), y = splat(opaque * 1e-3f);
  Vec sums[kChains];
  TK_UNROLL for (Vec& chain : sums) chain = splat(opaque);
  for (int64_t step = 0; step < steps; ++step) {
    TK_UNROLL for (Vec& chain : sums) {
      if constexpr (Paired) {
        chain = dot_pairs(x, y, chain);
      } else {
        chain = fma(x, y, chain);
      }
    }
  }
  TK_UNROLL for (const Vec& chain : sums) opaque = sum(chain);
}

}  // namespace

double burn(DType dtype, int64_t steps) {
  const bool paired = uses_pairs(dtype);
  parallel(thread_count(),
           [&](int64_t) { paired ? burn_thread<kHasPairDot>(steps) : burn_thread<false>(steps); });
  return double(steps) * thread_count() * kChains * kLanes * (paired ? 4 : 2);
}

}  // namespace tk::cpu::TK_ISA
