// What torch asks of a CUDA runtime: the current device and stream, and the hooks.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <utility>

namespace card {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr int kDevices = 2;
inline thread_local DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_streams[kDevices] = {};  // 0 is the default stream

inline DeviceIndex index_of(Device device) {
  TORCH_CHECK(device.index() < kDevices, "CUDA error: invalid device ordinal");
  return device.has_index() ? device.index() : current_device;
}

inline c10::StreamId new_stream() {
  static std::atomic<c10::StreamId> count = 0;
  return ++count;
}

// Work is done at once, so streams and events never have anything to wait for.
struct Guard : c10::impl::DeviceGuardImplInterface {
  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, Device(c10::kCUDA, index_of(device)), id);
  }

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(c10::kCUDA, current_device); }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return Device(c10::kCUDA, std::exchange(current_device, index_of(device)));
  }

  Stream getStream(Device d) const override { return stream(d, current_streams[index_of(d)]); }
  Stream getDefaultStream(Device d) const override { return stream(d, 0); }
  Stream getNewStream(Device d, int) const override { return stream(d, new_stream()); }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }

  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

}  // namespace card

namespace at {

// torch looks its hooks up by this class's name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return card::kDevices; }
  DeviceIndex deviceCount() const override { return card::kDevices; }
  DeviceIndex current_device() const override { return card::current_device; }
  DeviceIndex getCurrentDevice() const override { return card::current_device; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  Allocator* getCUDADeviceAllocator() const override { return c10::GetAllocator(kCUDA); }

  // The CPU's kernels draw the random numbers, so they need generators of their own kind.
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    return detail::getDefaultCPUGenerator();
  }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
