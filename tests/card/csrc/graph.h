// CUDA graphs. Like a real one, a graph repeats kernels on the addresses that it saw, keeps no
// tensor alive, and has no effect while it is captured.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>

#include <map>

#include "journal.h"
#include "memory.h"

namespace card {

using Stack = std::vector<c10::IValue>;

inline void run_cpu_kernel(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// `value` with each tensor in it replaced by `change(tensor)`.
template <class Change>
c10::IValue with_tensors(const c10::IValue& value, const Change& change) {
  const auto changed = [&](const Tensor& x) -> Tensor { return x.defined() ? change(x) : x; };
  if (value.isTensor()) return changed(value.toTensor());
  if (value.isTensorList()) {
    c10::List<Tensor> list;
    for (const Tensor& x : value.toTensorVector()) list.push_back(changed(x));
    return list;
  }
  if (value.isOptionalTensorList()) {
    c10::List<std::optional<Tensor>> list;
    for (const auto& x : value.toOptionalTensorVector()) {
      list.push_back(x ? std::optional(changed(*x)) : x);
    }
    return list;
  }
  return value;
}

inline std::vector<Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<Tensor> found;
  for (const auto& value : values) {
    with_tensors(value, [&](const Tensor& x) { return found.emplace_back(x); });
  }
  return found;
}

class Graph {
 public:
  Graph(DeviceIndex device, std::shared_ptr<Pool> pool)
      : device_(device), pool_(std::move(pool)), first_block_(pool_->blocks.size()) {}

  const std::shared_ptr<Pool>& pool() const { return pool_; }
  void invalidate() { is_valid_ = false; }

  // Call it for each of a kernel's tensors on the card, before the kernel runs.
  void use(const Tensor& x, bool writes, const std::string& op) {
    const Lease* held = Lease::of(x.storage());
    if (!x.numel() || (held && held->pool == pool_ && held->place >= first_block_)) return;
    borrowed_.push_back({x.storage().getWeakStorageImpl(), x.storage().data(), op});
    if (!writes) return;
    const Storage host = host_storage(x.storage());
    overwritten_.emplace_back(host,
                              std::string(static_cast<const char*>(host.data()), host.nbytes()));
  }

  void add(const c10::OperatorHandle& op, Stack arguments, std::vector<Tensor> results) {
    kernels_.push_back({op, std::move(arguments), std::move(results)});
  }

  // The kernels had to run to give their results' shapes. This takes back all that they wrote.
  void finish() {
    for (; !overwritten_.empty(); overwritten_.pop_back()) {
      const auto& [host, bytes] = overwritten_.back();
      std::memcpy(host.mutable_data(), bytes.data(), bytes.size());
    }
    poison_from(first_block_);
    TORCH_CHECK(is_valid_, "CUDA error: operation failed due to a previous error during capture");
  }

  void replay() {
    const Busy busy;
    for (const auto& [weak, address, op] : borrowed_) {
      const auto storage = weak.lock();
      TORCH_CHECK(storage && storage->data() == address, "the graph uses freed memory in ", op);
    }
    journal.add("replay", "graph", device_, 0, false);
    // A later graph of the pool may keep its results where this one keeps its temporaries.
    poison_from(first_block_);
    const c10::InferenceMode inference;
    const c10::impl::ExcludeDispatchKeyGuard unwatched(c10::autocast_dispatch_keyset |
                                                       c10::python_ks);
    for (const auto& [op, arguments, results] : kernels_) {
      Stack stack = arguments;
      run_cpu_kernel(op, &stack);
      const std::vector<Tensor> fresh = tensors_in(stack);
      for (size_t i = 0; i < results.size(); ++i) {
        if (!results[i].is_alias_of(fresh[i])) results[i].copy_(fresh[i]);
      }
    }
  }

 private:
  struct Kernel {
    c10::OperatorHandle op;
    Stack arguments;
    std::vector<Tensor> results;
  };
  struct Borrowed {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    const void* address;
    std::string op;
  };

  void poison_from(size_t first) {
    std::for_each(pool_->blocks.begin() + first, pool_->blocks.end(), poison);
  }

  DeviceIndex device_;
  std::shared_ptr<Pool> pool_;
  size_t first_block_;
  bool is_valid_ = true;
  std::vector<Kernel> kernels_;
  std::vector<Borrowed> borrowed_;
  std::vector<std::pair<Storage, std::string>> overwritten_;
};

// A capture belongs to a stream, so it takes in autograd's thread and leaves other threads alone.
class Captures {
 public:
  void set(c10::StreamId stream, Graph* graph) {
    std::lock_guard held(lock_);
    graphs_.erase(stream);
    if (graph) graphs_[stream] = graph;
  }

  Graph* on(DeviceIndex device) {
    if (!current_streams[device]) return nullptr;
    std::lock_guard held(lock_);
    const auto found = graphs_.find(current_streams[device]);
    return found == graphs_.end() ? nullptr : found->second;
  }

 private:
  std::mutex lock_;
  std::map<c10::StreamId, Graph*> graphs_;
};

inline Captures captures;

inline std::shared_ptr<Pool> capturing_pool(DeviceIndex device) {
  const Graph* graph = captures.on(device);
  return graph ? graph->pool() : nullptr;
}

inline bool waits_are_errors = false;  // torch.cuda.set_sync_debug_mode

inline void wait_for(DeviceIndex device, const std::string& why) {
  TORCH_CHECK(!waits_are_errors, "called a synchronizing CUDA operation (", why, ")");
  Graph* graph = captures.on(device);
  journal.add("sync", why, device, 0, graph);
  if (graph) graph->invalidate();
  TORCH_CHECK(!graph, "CUDA error: operation not permitted when stream is capturing (", why, ")");
}

}  // namespace card
