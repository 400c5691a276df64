// A libcuda.so.1 under Triton's real driver and launcher. It accepts every kernel and runs none.
#include <cstddef>
#include <cstdint>
#include <cstring>

extern "C" {

// From card.cpp.
int get_device();
void note_launch(const char* kernel, int64_t programs);

// Python sets these.
int card_architecture = 0, card_shared_memory = 0, card_multiprocessors = 0;

static int give(int* out, int value) { return *out = value, 0; }
static int give_handle(void** out) { return *out = &card_architecture, 0; }

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuGetErrorString(int, const char** text) { return *text = "simulated card", 0; }

int cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }
int cuDeviceGetCount(int* count) { return give(count, 2); }
int cuDevicePrimaryCtxRetain(void** context, int) { return give_handle(context); }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  switch (attribute) {  // CUdevice_attribute
    case 10:            // threads in a warp
      return give(value, 32);
    case 16:
      return give(value, card_multiprocessors);
    case 75:
      return give(value, card_architecture / 10);
    case 76:
      return give(value, card_architecture % 10);
    case 81:  // of a multiprocessor
    case 97:  // of a block that opts in
      return give(value, card_shared_memory);
    default:  // registers, and clocks that nothing reads
      return give(value, 1 << 16);
  }
}

int cuCtxGetCurrent(void** context) { return give_handle(context); }
int cuCtxSetCurrent(void*) { return 0; }
int cuCtxGetDevice(int* device) { return give(device, get_device()); }
int cuCtxGetLimit(size_t* limit, int) { return *limit = 0, 0; }
int cuCtxSetLimit(int, size_t) { return 0; }
int cuStreamIsCapturing(void*, int* status) { return give(status, 0); }
int cuPointerGetAttribute(uint64_t* out, int, uint64_t address) { return *out = address, 0; }

int cuModuleLoadData(void** module, const void*) { return give_handle(module); }
int cuModuleUnload(void*) { return 0; }

// A function's handle is a copy of its name, which also makes each handle unique.
int cuModuleGetFunction(char** function, void*, const char* name) {
  return *function = strdup(name), 0;
}

// Attribute 0 is the most threads in a block. The others are static memory and registers.
int cuFuncGetAttribute(int* value, int which, void*) { return give(value, which ? 0 : 1024); }
int cuFuncSetAttribute(void*, int, int) { return 0; }
int cuFuncSetCacheConfig(void*, int) { return 0; }

// A launch's configuration begins with its grid.
int cuLaunchKernelEx(const unsigned* grid, const char* function, void**, void**) {
  note_launch(function, int64_t(grid[0]) * grid[1] * grid[2]);
  return 0;
}

}  // extern "C"
