// A feed-forward's activation on a whole tile.
#pragma once

#include "functions.h"
#include "tile.h"

namespace tk::cpu::TK_ISA {

// In place. With a gate, which is laid out as the tile is, it is the gate that is activated.
inline void activate_tile(Activation activation, const Tile& tile, const float* gate) {
  with_activation(activation, [gate, hidden = tile.data, size = tile.rows * tile.pitch](auto a) {
    constexpr Activation kActivation = decltype(a)::value;
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec value = load(hidden + i);
      store(hidden + i,
            gate ? activate<kActivation>(load(gate + i)) * value : activate<kActivation>(value));
    }
  });
}

}  // namespace tk::cpu::TK_ISA
