#include "quantised.h"

#include "element.h"
#include "entries.h"
#include "product.h"
#include "stream.h"

namespace tk::cpu::TK_ISA {
namespace {

constexpr auto kAllLanes = std::make_integer_sequence<int, kLanes>{};
constexpr int64_t kBand = kInterleavedUnits;
constexpr int kHalfBandVectors = kBand / 2 / kLanes;
constexpr int kStepFeatures = 32, kStepVectors = kStepFeatures / kLanes;  // of a NibbleReader
constexpr int64_t kFetchDistance = 1024;

enum class Format { Plain, Int8, Nibbles, InterleavedNibbles };

Format format_of(const Weight& weight) {
  if (!weight.scales.scales) return Format::Plain;
  if (weight.codes.dtype == DType::Int8) return Format::Int8;
  const bool is_interleaved = weight.scales.scales.dtype == DType::BFloat16;
  return is_interleaved ? Format::InterleavedNibbles : Format::Nibbles;
}

int64_t features_in_block(const Weight& weight) {
  return 2 * weight.codes.cols / weight.scales.scales.cols;
}

// Calls `body(scale_at)`, where `scale_at(i)` has the i-th block's scale in every lane.
template <class Body>
TK_INLINE void with_block_scales(const Scales& all, const Body& body) {
  const char *scales = all.scales.data, *levels = all.scale_levels.data;
  const auto at = [](const char* floats, int64_t i)
                      TK_INLINE_LAMBDA { return splat(load_as<float>(floats + 4 * i)); };
  if (!levels) return body([=](int64_t i) TK_INLINE_LAMBDA { return at(scales, i); });
  const char* groups = all.scale_groups.data;
  const Vec offset = at(all.scale_offset.data, 0);
  body([=](int64_t i) TK_INLINE_LAMBDA {
    return fma(at(levels, uint8_t(scales[i])), at(groups, uint64_t(i) / kScalesInGroup), offset);
  });
}

// The values of two features, [feature][vector], of all the units of a band.
TK_INLINE void load_band(const Table& levels, const char* codes,
                         Vec (&values)[2][2 * kHalfBandVectors]) {
  TK_UNROLL for (int v = 0; v < kHalfBandVectors; ++v) {
    const Words both = widen(load_as<Halves>(codes + v * sizeof(Halves)));
    TK_UNROLL for (int i = 0; i < 4; ++i) {
      values[i / 2][i % 2 * kHalfBandVectors + v] = levels[both >> 4 * i];
    }
  }
}

TK_INLINE Vec band_scales(const Matrix& scales, int64_t band, int vector, int64_t block) {
  return Element<DType::BFloat16>::load(scales.at(band + vector * kLanes, block));
}

// The whole bands that hold these units.
TK_INLINE Span bands_of(Span units) {
  const int64_t first = units.first / kBand * kBand;
  return {first, round_up(units.end(), kBand) - first};
}

// A few tokens. As in stream.cpp, a pass takes one row from each of several distant stretches.

constexpr int kDotUnits = kLanes == 16 ? 4 : 1, kDotTokens = 4;

// `input` has its features in the order in which `levels` gives a weight's. A block has `features`.
template <int Tokens, class ScaleAt>
TK_INLINE void dot_nibbles(const Tile input, const Weight& weight, const NibbleReader levels,
                           int64_t features, const int64_t (&units)[kDotUnits],
                           const ScaleAt scale_at, const Tile out, int64_t first_unit) {
  const int64_t blocks = weight.scales.scales.cols;
  const char* rows[kDotUnits];
  TK_UNROLL for (int u = 0; u < kDotUnits; ++u) rows[u] = weight.codes.at(units[u], 0);
  // With too few sums, each multiply-add would wait for the one before.
  constexpr int kChains = most(least(8 / (Tokens * kDotUnits), 4 / Tokens), 1);
  Vec sums[kChains][Tokens][4] = {};
  for (int64_t block = 0, c = 0; block < blocks; ++block) {
    NibbleReader scaled[kDotUnits];
    TK_UNROLL for (int u = 0; u < kDotUnits; ++u) {
      __builtin_prefetch(rows[u] + c / 2 + kFetchDistance);
      scaled[u] = levels.scaled(scale_at(units[u] * blocks + block));
    }
    for (const int64_t end = c + features; c < end; c += kStepFeatures) {
      TK_UNROLL for (int u = 0; u < kDotUnits; ++u) {
        Vec w[kStepVectors];
        scaled[u].read(rows[u] + (c >> 1), w);
        TK_UNROLL for (int i = 0; i < kStepVectors * Tokens; ++i) {
          const int v = i / Tokens, t = i % Tokens;
          add_product(sums[v % kChains][t][u], w[v], load(input.row(t) + c + v * kLanes));
        }
      }
    }
  }
  TK_UNROLL for (int t = 0; t < Tokens; ++t) {
    TK_UNROLL for (int i = kDotUnits; i < kChains * kDotUnits; ++i) {
      sums[0][t][i % kDotUnits] += sums[i / kDotUnits][t][i % kDotUnits];
    }
    const Vec totals = kDotUnits == 1 ? splat(sum(sums[0][t][0])) : sum_each(sums[0][t]);
    TK_UNROLL for (int u = 0; u < kDotUnits; ++u) out.row(t)[units[u] - first_unit] = totals[u];
  }
}

Tile in_readers_order(Scratch& scratch, const Tile input) {
  if constexpr (NibbleReader::kKeepsOrder) return input;
  const Tile apart = Tile::allocate(scratch, input.rows, input.cols);
  for (int64_t t = 0; t < input.rows; ++t) {
    for (int64_t c = 0; c < input.cols; c += 2 * kLanes) {
      const Vec first = load(input.row(t) + c), second = load(input.row(t) + c + kLanes);
      store(apart.row(t) + c, unzip<0>(first, second, kAllLanes));
      store(apart.row(t) + c + kLanes, unzip<1>(first, second, kAllLanes));
    }
  }
  return apart;
}

void dot_nibble_rows(const Tile input, const Weight& weight, Span span, const Tile out) {
  Scratch scratch;
  const Tile tokens = in_readers_order(scratch, input);
  const NibbleReader levels(weight.scales.levels.data);
  const int64_t gap = ceil_div(span.count, kDotUnits), features = features_in_block(weight);
  with_block_scales(weight.scales, [&](const auto scale_at) {
    for (int64_t first = 0; first < gap; ++first) {
      int64_t units[kDotUnits];
      TK_UNROLL for (int u = 0; u < kDotUnits; ++u) {
        units[u] = span.first + least(first + u * gap, span.count - 1);
      }
      each_group<kDotTokens>(
          input.rows, [&]<int Tokens>(int64_t t, Constant<Tokens>) TK_INLINE_LAMBDA {
            dot_nibbles<Tokens>(tokens.slice_rows(t, Tokens), weight, levels, features, units,
                                scale_at, out.slice_rows(t, Tokens), span.first);
          });
    }
  });
}

// The units of a band run along the lanes, so a block's sums are scaled, and not its values.
template <int Tokens>
TK_INLINE void dot_band(const Tile input, const Weight& weight, int64_t band, const Tile out) {
  constexpr int kVectors = 2 * kHalfBandVectors;
  const Table levels(weight.scales.levels.data);
  const Matrix scales = weight.scales.scales;
  const int64_t features = features_in_block(weight);
  const char* codes = weight.codes.at(band, 0);
  Vec totals[Tokens][kVectors] = {};
  for (int64_t block = 0, c = 0; block < scales.cols; ++block) {
    Vec sums[Tokens][2][kVectors] = {};
    for (const int64_t end = c + features; c < end; c += 2, codes += kBand) {
      __builtin_prefetch(codes + 2 * kFetchDistance);
      Vec w[2][kVectors];
      load_band(levels, codes, w);
      TK_UNROLL for (int i = 0; i < 2 * Tokens; ++i) {
        const Vec x = splat(input.row(i / 2)[c + i % 2]);
        TK_UNROLL for (int v = 0; v < kVectors; ++v) {
          add_product(sums[i / 2][i % 2][v], w[i % 2][v], x);
        }
      }
    }
    TK_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec scale = band_scales(scales, band, v, block);
      TK_UNROLL for (int t = 0; t < Tokens; ++t) {
        totals[t][v] = fma(sums[t][0][v] + sums[t][1][v], scale, totals[t][v]);
      }
    }
  }
  TK_UNROLL for (int t = 0; t < Tokens; ++t) {
    TK_UNROLL for (int v = 0; v < kVectors; ++v) store(out.row(t) + v * kLanes, totals[t][v]);
  }
}

void dot_bands(const Tile input, const Weight& weight, Span units, const Tile out) {
  Scratch scratch;
  const Span bands = bands_of(units);
  const Tile sums = Tile::allocate(scratch, input.rows, bands.count);
  for (int64_t at = 0; at < bands.count; at += kBand) {
    each_group<kLanes / 4>(input.rows,
                           [&]<int Tokens>(int64_t t, Constant<Tokens>) TK_INLINE_LAMBDA {
                             dot_band<Tokens>(input.slice_rows(t, Tokens), weight, bands.first + at,
                                              sums.slice_rows(t, Tokens).slice_cols(at, kBand));
                           });
  }
  read(sums.matrix().slice_cols(units.first - bands.first, units.count), out);
}

// One row, with the scale of each of these units.
Tile unit_scales(Scratch& scratch, const Weight& weight, Span units) {
  const Tile scales = Tile::allocate(scratch, 1, units.count);
  read(weight.scales.scales.slice_rows(units.first, units.count).transposed(), scales);
  return scales;
}

void dot_int8_rows(const Tile input, const Weight& weight, Span units, const Tile out) {
  Scratch scratch;
  const float* scales = unit_scales(scratch, weight, units).data;
  dot_rows(input, weight.codes.slice_rows(units.first, units.count), out);
  for (int64_t t = 0; t < out.rows; ++t) {
    for (int64_t c = 0; c < out.cols; c += kLanes) {
      store(out.row(t) + c, load(out.row(t) + c) * load(scales + c));
    }
  }
}

// Many tokens. Each of these fills rows of `to`, which are padded to whole vectors.

template <class E>
void widen_int8(const Weight& weight, Span units, Span features, const Matrix to) {
  using Code = Element<DType::Int8>;
  Scratch scratch;
  const float* scales = unit_scales(scratch, weight, units).data;
  for (int64_t u = 0; u < units.count; ++u) {
    const char* codes = weight.codes.at(units.first + u, features.first);
    const Vec scale = splat(scales[u]);
    for (int64_t c = 0; c < features.count; c += kLanes) {
      const int64_t left = features.count - c;
      const Vec x = left >= kLanes ? Code::load(codes + c) : Code::gather(codes + c, 1, left);
      E::store(to.data + u * to.row_stride + c * E::kSize, x * scale);
    }
  }
}

template <class E>
void widen_nibbles(const Weight& weight, Span units, Span features, const Matrix to) {
  const NibbleReader levels(weight.scales.levels.data);
  const int64_t blocks = weight.scales.scales.cols;
  const int shift = __builtin_ctzll(features_in_block(weight));
  with_block_scales(weight.scales, [&](const auto scale_at) {
    for (int64_t u = units.first; u < units.end(); ++u) {
      const char* codes = weight.codes.at(u, 0);
      char* at = to.at(u - units.first, 0);
      for (int64_t c = features.first; c < features.end(); c += kStepFeatures) {
        Vec w[kStepVectors];
        levels.scaled(scale_at(u * blocks + (c >> shift))).read(codes + c / 2, w);
        TK_UNROLL for (int v = 0; v < kStepVectors; v += 2, at += 2 * kLanes * E::kSize) {
          Vec two[] = {w[v], w[v + 1]};
          if constexpr (!NibbleReader::kKeepsOrder) interleave(two);
          E::store(at, two[0]), E::store(at + kLanes * E::kSize, two[1]);
        }
      }
    }
  });
}

// Here a row of `to` is a feature.
template <class E>
void widen_bands(const Weight& weight, Span bands, Span features, const Matrix to) {
  const Table levels(weight.scales.levels.data);
  const Matrix scales = weight.scales.scales;
  const int shift = __builtin_ctzll(features_in_block(weight));
  for (int64_t band = bands.first; band < bands.end(); band += kBand) {
    const char* codes = weight.codes.at(band, 0);
    for (int64_t c = features.first; c < features.end(); c += 2) {
      Vec w[2][2 * kHalfBandVectors];
      load_band(levels, codes + c / 2 * kBand, w);
      TK_UNROLL for (int v = 0; v < 2 * kHalfBandVectors; ++v) {
        const Vec scale = band_scales(scales, band, v, c >> shift);
        char* at = to.at(c - features.first, band - bands.first + v * kLanes);
        E::store(at, w[0][v] * scale);
        E::store(at + to.row_stride, w[1][v] * scale);
      }
    }
  }
}

// weight[units, features], in whichever layout costs least. A quantised one is put in `dtype`.
Matrix widened(Scratch& scratch, const Weight& weight, Span units, Span features, DType dtype) {
  const auto room = [&](int64_t rows, int64_t cols) {
    const int64_t pitch = round_up(cols, kLanes) * size_of(dtype);
    char* data = reinterpret_cast<char*>(scratch.floats(rows * pitch / 4));
    return Matrix{data, dtype, rows, cols, pitch, size_of(dtype)};
  };
  const Format format = format_of(weight);
  if (format == Format::Plain) {
    return weight.codes.slice_rows(units.first, units.count)
        .slice_cols(features.first, features.count);
  }
  if (format == Format::InterleavedNibbles) {
    const Span bands = bands_of(units);
    const Matrix to = room(features.count, bands.count);
    with_float_element(dtype,
                       [&](auto e) { widen_bands<decltype(e)>(weight, bands, features, to); });
    return to.transposed().slice_rows(units.first - bands.first, units.count);
  }
  const Matrix to = room(units.count, features.count);
  with_float_element(dtype, [&](auto e) {
    using E = decltype(e);
    (format == Format::Int8 ? widen_int8<E> : widen_nibbles<E>)(weight, units, features, to);
  });
  return to;
}

}  // namespace

void dot_units(const Tile& input, const Weight& weight, Span units, const Tile& out) {
  switch (format_of(weight)) {
    case Format::Plain:
      return dot_rows(input, weight.codes.slice_rows(units.first, units.count), out);
    case Format::Int8:
      return dot_int8_rows(input, weight, units, out);
    case Format::Nibbles:
      return dot_nibble_rows(input, weight, units, out);
    case Format::InterleavedNibbles:
      return dot_bands(input, weight, units, out);
  }
}

void multiply_widened(const Matrix& left, const Weight& weight, bool transposed, Span outputs,
                      const Tile& out) {
  const bool paired = uses_pairs(left.dtype);
  const DType dtype = paired ? DType::BFloat16 : DType::Float32;
  const Partition blocks(left.cols, kPanelCols, ceil_div(left.cols, kBlockRows));
  if (left.cols == 0) fill(out, 0);
  for (int64_t i = 0; i < blocks.parts(); ++i) {
    const Span depth = blocks[i];
    Scratch scratch;
    const Matrix right = transposed ? widened(scratch, weight, depth, outputs, dtype)
                                    : widened(scratch, weight, outputs, depth, dtype).transposed();
    const Tile room = room_for_groups(scratch, depth.count, outputs.count);
    multiply(left.slice_cols(depth.first, depth.count), pack_in_groups(right, paired, room), out,
             i == 0 ? Into::Replace : Into::Add);
  }
}

void quantised_linear_backward(const QuantisedBackwardArgs& args) {
  each_widened_part(args.grad_out, args.out.cols, [&](Span tokens, Span features) {
    const auto part_of = [&](const Matrix& m) {
      return m.slice_rows(tokens.first, tokens.count).slice_cols(features.first, features.count);
    };
    Scratch scratch;
    const Tile tile = Tile::allocate(scratch, tokens.count, features.count);
    multiply_widened(args.grad_out.slice_rows(tokens.first, tokens.count),
                     {args.weight, args.scales}, true, features, tile);
    write_sum(tile, part_of(args.residual), part_of(args.out));
  });
}

void widen_weight(const WidenArgs& args) {
  const Matrix out = args.out;
  const Partition bands(out.rows, kBand, ceil_div(out.rows, kBand));
  parallel_if(is_worth_threads(out), bands.parts(), [&](int64_t task) {
    const Span units = bands[task];
    for (int64_t c = 0; c < out.cols; c += kBlockRows) {
      const Span features = {c, least(kBlockRows, out.cols - c)};
      Scratch scratch;
      const Tile tile = Tile::allocate(scratch, units.count, features.count);
      read(widened(scratch, {args.weight, args.scales}, units, features, DType::Float32), tile);
      write(tile, out.slice_rows(units.first, units.count).slice_cols(c, features.count));
    }
  });
}

}  // namespace tk::cpu::TK_ISA
