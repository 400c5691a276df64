// A row of a matrix, spread over the threads of blockDim.x: loads, stores, sums and dropout.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../args.h"
#include "../philox.h"

namespace tk::cuda {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 512;
// Neighbours that one thread handles together: 16 bytes of 16-bit values, and one Philox call.
constexpr int kChunk = kDrawsPerCall;

using Chunk = float[kChunk];

template <class T>
struct alignas(16) Pack {
  static constexpr int kSize = 16 / sizeof(T);
  T values[kSize];
};

// The dtype is the same for every thread, so the branch is cheap and one kernel serves every mix.
template <class Body>
__device__ __forceinline__ void with_type(DType dtype, const Body& body) {
  if (dtype == DType::Float32) {
    body(float{});
  } else if (dtype == DType::BFloat16) {
    body(__nv_bfloat16{});
  } else {
    body(__half{});
  }
}

// Whether every chunk of every row can be moved with 16-byte accesses.
inline bool is_packed(const Matrix& m) {
  return !m || (m.rows_are_dense() && m.cols % kChunk == 0 && m.row_stride % 16 == 0 &&
                reinterpret_cast<uintptr_t>(m.data) % 16 == 0);
}

// This thread's N chunks of a row, from column `first` on. With `Packed`, the operands all pass
// is_packed. Without, they may have any width and strides.
template <int N, bool Packed>
struct Slice {
  int64_t first, width;

  __device__ int64_t col(int chunk) const {
    return first + (chunk * blockDim.x + threadIdx.x) * kChunk;
  }
  __device__ bool holds(int chunk, int i = 0) const {
    return col(chunk) + (Packed ? 0 : i) < width;
  }

  // Calls body(chunk, i) for each element that lies inside the row.
  template <class Body>
  __device__ __forceinline__ void each(const Body& body) const {
#pragma unroll
    for (int n = 0; n < N; ++n) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (holds(n, i)) body(n, i);
      }
    }
  }

  // Calls body(chunk, i, value) for each element of a row of `m`.
  template <class Body>
  __device__ __forceinline__ void read(const Matrix& m, int64_t row, const Body& body) const {
    const char* base = m.data + row * m.row_stride;
    with_type(m.dtype, [&](auto type) {
      using T = decltype(type);
      if constexpr (Packed) {
        // Every load is issued before the first value is used.
        constexpr int kSize = Pack<T>::kSize;
        uint4 bits[N][kChunk / kSize] = {};
#pragma unroll
        for (int n = 0; n < N; ++n) {
#pragma unroll
          for (int p = 0; p < kChunk / kSize; ++p) {
            if (holds(n)) bits[n][p] = reinterpret_cast<const uint4*>(base + col(n) * sizeof(T))[p];
          }
        }
        each([&](int n, int i) {
          Pack<T> pack;
          memcpy(static_cast<void*>(&pack), &bits[n][i / kSize], sizeof pack);
          body(n, i, float(pack.values[i % kSize]));
        });
      } else {
        each([&](int n, int i) {
          body(n, i, float(*reinterpret_cast<const T*>(base + (col(n) + i) * m.col_stride)));
        });
      }
    });
  }

  __device__ __forceinline__ void write(const Matrix& m, int64_t row, const Chunk (&x)[N]) const {
    with_type(m.dtype, [&](auto type) {
      using T = decltype(type);
      T* base = reinterpret_cast<T*>(m.data + row * m.row_stride);
      if constexpr (Packed) {
#pragma unroll
        for (int n = 0; n < N; ++n) {
#pragma unroll
          for (int i = 0; i < kChunk; i += Pack<T>::kSize) {
            Pack<T> pack;
#pragma unroll
            for (int j = 0; j < Pack<T>::kSize; ++j) pack.values[j] = T(x[n][i + j]);
            uint4 bits;
            memcpy(&bits, &pack, sizeof bits);
            if (holds(n)) *reinterpret_cast<uint4*>(base + col(n) + i) = bits;
          }
        }
      } else {
        each([&](int n, int i) { base[col(n) + i] = T(x[n][i]); });
      }
    });
  }

  __device__ __forceinline__ void round(Chunk (&x)[N], DType dtype) const {
    with_type(dtype, [&](auto type) {
      each([&](int n, int i) { x[n][i] = float(decltype(type)(x[n][i])); });
    });
  }

  __device__ __forceinline__ void drop(Chunk (&x)[N], int64_t row, const Matrix& seed,
                                       DropoutRate rate) const {
    if (rate.threshold == 0) return;
    const uint64_t key = *reinterpret_cast<const uint64_t*>(seed.data);
#pragma unroll
    for (int n = 0; n < N; ++n) {
      uint32_t words[] = {uint32_t(col(n) / kChunk), uint32_t(row), 0, uint32_t(row >> 32)};
      philox(words, key, MultiplyWide{});
      // Four neighbouring threads pool their draws as one bit for each of the group's columns.
      uint32_t keep = 0;
#pragma unroll
      for (int i = 0; i < kDrawsPerCall; ++i) {
        const uint32_t draw = words[i / 2] >> (i % 2 * 16) & 0xFFFF;
        keep |= uint32_t(draw >= rate.threshold) << (i / 2 * 8 + i % 2);
      }
      keep <<= threadIdx.x % 4 * 2;
      keep |= __shfl_xor_sync(0xFFFFFFFFu, keep, 1);
      keep |= __shfl_xor_sync(0xFFFFFFFFu, keep, 2);
      keep >>= threadIdx.x % 4 * kChunk;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) x[n][i] *= keep >> i & 1 ? rate.scale : 0;
    }
  }

 private:
  struct MultiplyWide {
    TK_INLINE void operator()(uint32_t a, uint32_t b, uint32_t& high, uint32_t& low) const {
      const uint64_t product = uint64_t(a) * b;
      high = uint32_t(product >> 32);
      low = uint32_t(product);
    }
  };
};

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int offset = kWarp / 2; offset > 0; offset /= 2) {
    value += __shfl_xor_sync(0xFFFFFFFFu, value, offset);
  }
  return value;
}

// Sums over a row's threads: one warp, or else the whole block.
template <int Count>
__device__ __forceinline__ void row_sums(float (&values)[Count]) {
  __shared__ float partial[Count][kWarp];
  for (float& value : values) value = warp_sum(value);
  if (blockDim.x == kWarp) return;
  const unsigned lane = threadIdx.x % kWarp;
  __syncthreads();  // the previous sums have been read
  for (int k = 0; k < Count && lane == 0; ++k) partial[k][threadIdx.x / kWarp] = values[k];
  __syncthreads();
  for (int k = 0; k < Count; ++k) {
    values[k] = warp_sum(lane < blockDim.x / kWarp ? partial[k][lane] : 0.0f);
  }
}

__device__ __forceinline__ float row_sum(float value) {
  float values[] = {value};
  row_sums(values);
  return values[0];
}

// With `Packed` the threads hold the whole row in registers and read it once. Without, they walk
// along it and read it again for each pass.
template <int N, bool Packed, class Fetch>
struct Passes {
  int64_t width;
  const Fetch& fetch;

  __device__ __forceinline__ Passes(int64_t row_width, const Fetch& fetch_slice)
      : width(row_width), fetch(fetch_slice) {
    if (Packed) fetch(Slice<N, Packed>{0, width});
  }

  template <class Body>
  __device__ __forceinline__ void operator()(const Body& body) const {
    if constexpr (Packed) {
      body(Slice<N, Packed>{0, width});
    } else {
      for (int64_t first = 0; first < width; first += N * kChunk * blockDim.x) {
        fetch(Slice<N, Packed>{first, width});
        body(Slice<N, Packed>{first, width});
      }
    }
  }
};

// How a block's threads are laid over rows of one width.
struct RowPlan {
  int chunks;  // per thread
  bool packed;
  dim3 block;

  RowPlan(int64_t width, bool operands_packed, int max_chunks) {
    const int64_t row_chunks = ceil_div(width, kChunk);
    packed = operands_packed && row_chunks <= max_chunks * kMaxThreads;
    const int64_t threads =
        least(round_up(ceil_div(row_chunks, packed ? max_chunks : 1), kWarp), kMaxThreads);
    chunks = packed ? ceil_div(row_chunks, threads) : 1;
    // A row that fits one warp needs no barrier, so four of them share a block.
    block = dim3(threads, threads == kWarp ? 4 : 1);
  }
};

}  // namespace tk::cuda
