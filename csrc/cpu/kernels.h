// The CPU kernels' interface: one table per instruction set, and what they need from their host.
#pragma once

#include "../args.h"

namespace tk::cpu {

struct Kernels {
  void (*attention)(const AttentionArgs&);
  void (*summarise_mask)(const MaskSummaryArgs&);
  void (*norm)(const NormArgs&);
  void (*product)(const ProductArgs&);
  void (*qkv)(const QkvArgs&);
  void (*feed_forward)(const FeedForwardArgs&);
  void (*moe)(const MoeArgs&);
  void (*decode_linear)(const DecodeLinearArgs&);
  void (*dropout)(const DropoutArgs&);
  void (*rotary)(const RotaryArgs&);
  void (*cross_entropy)(const CrossEntropyArgs&);
  void (*attention_backward)(const AttentionBackwardArgs&);
  void (*norm_backward)(const NormBackwardArgs&);
  void (*feed_forward_backward)(const FeedForwardBackwardArgs&);
  void (*moe_backward)(const MoeBackwardArgs&);
  void (*rotary_backward)(const RotaryBackwardArgs&);
  void (*quantised_linear_backward)(const QuantisedBackwardArgs&);
  void (*widen_weight)(const WidenArgs&);
  // Runs nothing but multiply-adds on every thread, and returns how many operations that was.
  double (*burn)(DType, int64_t steps);
};

// The table in use: the best that this processor runs, unless `select` chose another.
const Kernels& selected_kernels();
void select(const char* isa);

// What the bindings call: that table, unless this thread has put another before it.
const Kernels& kernels();
void intercept(const Kernels* table);

// The host's thread pool. Tasks are handed out in order, to whichever thread is free.
int64_t thread_count();
void run_tasks(int64_t count, void (*task)(const void* context, int64_t index),
               const void* context);

template <class Task>
TK_INLINE void parallel(int64_t count, const Task& task) {
  run_tasks(
      count, [](const void* context, int64_t i) { (*static_cast<const Task*>(context))(i); },
      &task);
}

}  // namespace tk::cpu
