// The card's memory is the host's. Each of the card's storages leases a storage of the CPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <vector>

#include "device.h"

namespace card {

using at::Tensor;
using c10::Storage;

struct Usage {
  int64_t allocated = 0, peak = 0;
  int64_t pooled = 0;  // freed, but held back by the pool of a graph
};

inline std::mutex usage_lock;
inline Usage usage[kDevices];
inline bool poisons = true;

// All ones is NaN in every float type, so a read of memory that nobody wrote shows in the result.
inline void poison(const Storage& host) {
  if (poisons && host.data()) std::memset(host.mutable_data(), 0xFF, host.nbytes());
}

// The memory that captures have allocated. It stays reserved at its high-water mark.
struct Pool {
  DeviceIndex device;
  int64_t spare = 0;
  std::vector<Storage> blocks;  // in the order of their allocation

  ~Pool() {
    std::lock_guard lock(usage_lock);
    usage[device].pooled -= spare;
  }
};

// The pool of the capture that is under way on the device's current stream, if there is one.
inline std::shared_ptr<Pool> capturing_pool(DeviceIndex device);

struct Lease {
  Storage host;
  DeviceIndex device;
  int64_t bytes;
  std::shared_ptr<Pool> pool;
  size_t place = 0;  // among the pool's blocks

  Lease(Storage storage, DeviceIndex device)
      : host(std::move(storage)),
        device(device),
        bytes((host.nbytes() + 511) / 512 * 512),  // as torch's allocator rounds
        pool(capturing_pool(device)) {
    std::lock_guard lock(usage_lock);
    Usage& used = usage[device];
    used.peak = std::max(used.peak, used.allocated += bytes);
    if (!pool) return;
    place = pool->blocks.size();
    pool->blocks.push_back(host);
    hold_back(-std::min(bytes, pool->spare));
  }

  ~Lease() {
    std::lock_guard lock(usage_lock);
    usage[device].allocated -= bytes;
    if (pool) hold_back(bytes);
  }

  void hold_back(int64_t more) {
    pool->spare += more;
    usage[device].pooled += more;
  }

  static void end(void* lease) { delete static_cast<Lease*>(lease); }

  // Null for a storage that was made around a bare address.
  static Lease* of(const Storage& storage) { return storage.data_ptr().cast_context<Lease>(end); }
};

inline c10::DataPtr lease(const Storage& host, DeviceIndex device) {
  return {host.mutable_data(), new Lease(host, device), Lease::end, Device(c10::kCUDA, device)};
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    Storage host(Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), /*resizable=*/true);
    poison(host);
    return lease(host, current_device);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
};

inline Allocator allocator;

inline Tensor laid_out_like(const Tensor& like, Storage storage, c10::DispatchKey key) {
  c10::DispatchKeySet keys(key);
  // Forward-mode differentiation has tensors of zeros that hold no memory.
  if (like._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);
  Tensor x = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  x.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                 like.storage_offset());
  // `copy_` is what applies these, so they reach its kernel.
  x._set_conj(like.is_conj());
  x._set_neg(like.is_neg());
  return x;
}

inline Storage host_storage(const Storage& storage) {
  if (Lease* held = Lease::of(storage)) return held->host;
  return Storage(Storage::use_byte_size_t(), storage.nbytes(),
                 c10::DataPtr(storage.mutable_data(), c10::kCPU));
}

// The same memory as a CPU tensor.
inline Tensor on_host(const Tensor& x) {
  return laid_out_like(x, host_storage(x.storage()), c10::DispatchKey::CPU);
}

// What a CPU kernel has made, as a tensor of the card.
inline Tensor on_card(const Tensor& x, DeviceIndex device) {
  TORCH_CHECK_NOT_IMPLEMENTED(x.has_storage(), "the simulated card has only dense tensors");
  Storage storage(Storage::use_byte_size_t(), x.storage().nbytes(), lease(x.storage(), device),
                  &allocator, /*resizable=*/true);
  return laid_out_like(x, std::move(storage), c10::DispatchKey::CUDA);
}

// A CPU kernel may have resized the tensor that it wrote to.
inline void follow(const Tensor& x, const Tensor& host) {
  if (x.storage().data() != host.storage().data()) {
    x.storage().set_data_ptr_noswap(lease(host.storage(), x.get_device()));
    x.storage().set_nbytes(host.storage().nbytes());
  }
  if (x.sizes() != host.sizes() || x.strides() != host.strides()) {
    x.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(),
                                                   host.storage_offset());
  }
}

}  // namespace card
