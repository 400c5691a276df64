#include "gemm.h"

#include "element.h"

namespace tk::cpu::TK_ISA {
namespace {

// Sums restart this often: one long float32 sum would lose more than torch's blocked ones.
constexpr int64_t kSumSteps = 128;

// Adds one strip's products to `sums`.
template <bool Paired, int Rows, int Vectors>
TK_INLINE void sum_steps(const Matrix left, const Tile panel, Vec (&sums)[Rows][Vectors],
                         Prefetcher& ahead) {
  const char* a = left.data;
  const float* b = panel.data;
  const auto step = [&]() TK_INLINE_LAMBDA {
    Vec column[Vectors];
    TK_UNROLL for (int v = 0; v < Vectors; ++v) column[v] = load(b + v * kLanes);
    TK_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec x = Vec(Words{} + load_as<uint32_t>(a + r * left.row_stride));
      TK_UNROLL for (int v = 0; v < Vectors; ++v) {
        if constexpr (Paired) {
          sums[r][v] = dot_pairs(column[v], x, sums[r][v]);
        } else {
          add_product(sums[r][v], column[v], x);
        }
      }
    }
    a += left.col_stride, b += panel.pitch;
    asm("" : "+r"(a), "+r"(b));  // or each unrolled step gets pointers of its own, which spill
  };
  Prefetcher::Cursor cursor = ahead.cursor;
  int64_t steps = panel.rows;
  for (; steps >= kStepsPerFetch; steps -= kStepsPerFetch) {
    ahead.advance(cursor);
    TK_UNROLL for (int n = 0; n < kStepsPerFetch; ++n) step();
  }
  for (; steps > 0; --steps) step();
  ahead.cursor = cursor;
}

// For an output that is a whole number of strips, each of Rows rows and Vectors vectors.
template <bool Paired, int Rows, int Vectors>
void multiply_strips(const Matrix& left, const Tile& panel, int64_t group_pitch, const Tile& out,
                     Into into, Prefetcher& ahead) {
  for (int64_t row = 0; row < out.rows; row += Rows) {
    Tile group = panel;
    for (int64_t col = 0; col < out.cols; col += Vectors * kLanes, group.data += group_pitch) {
      for (int64_t done = 0; done < panel.rows; done += kSumSteps) {
        Vec sums[Rows][Vectors] = {};
        sum_steps<Paired>(left.slice_rows(row, Rows).slice_cols(done, kSumSteps),
                          group.slice_rows(done, kSumSteps), sums, ahead);
        const int64_t pitch = out.pitch;
        const bool adds = into == Into::Add || done > 0;
        float* at = out.row(row) + col;
        TK_UNROLL for (int r = 0; r < Rows; ++r, at += pitch) {
          TK_UNROLL for (int v = 0; v < Vectors; ++v) {
            store(at + v * kLanes, adds ? load(at + v * kLanes) + sums[r][v] : sums[r][v]);
          }
        }
      }
    }
  }
}

using Strips = void (*)(const Matrix&, const Tile&, int64_t, const Tile&, Into, Prefetcher&);

template <bool Paired, int... I>
Strips strips_for(int64_t rows, int64_t vectors, std::integer_sequence<int, I...>) {
  static constexpr Strips kAll[] = {
      multiply_strips<Paired, I / kMaxVectors + 1, I % kMaxVectors + 1>...};
  return kAll[(rows - 1) * kMaxVectors + vectors - 1];
}

// Whether neighbours in a row already lie in memory as the words that the product takes.
bool rows_are_words(const Matrix& m, bool paired) {
  if (!m.rows_are_dense()) return false;
  return paired ? m.dtype == DType::BFloat16 && m.cols % 2 == 0 : m.dtype == DType::Float32;
}

Matrix rows_as_words(const Matrix& m, bool paired) {
  return {m.data, DType::Float32, m.rows, m.cols >> paired, m.row_stride, 4};
}

struct Source {
  Matrix matrix;
  bool ready;  // each of its rows is already one step of the panel
};

Source steps_of(const Matrix& from, bool paired) {
  if (!rows_are_words(from.transposed(), paired)) return {from, false};
  return {rows_as_words(from.transposed(), paired).transposed(), true};
}

// Each two dense rows of bfloat16 become one step.
void read_pairs(const Matrix& source, const Tile& target) {
  const Matrix from = source;
  const Tile to = target;
  using E = Element<DType::BFloat16>;
  const int64_t whole = from.cols / kLanes * kLanes;
  for (int64_t r = 0; r < from.rows; r += 2) {
    const char *first = from.at(r, 0), *second = first + from.row_stride;
    float* step = to.row(r / 2);
    const auto join = [&](int64_t c, Vec a, Vec b) { store(step + c, Words(a) >> 16 | Words(b)); };
    const bool is_alone = r + 1 == from.rows;
    int64_t c = 0;
    for (; c < whole && !is_alone; c += kLanes)
      join(c, E::load(first + 2 * c), E::load(second + 2 * c));
    for (; c < from.cols; c += kLanes) {
      const int64_t count = least(kLanes, from.cols - c);
      join(c, E::gather(first + 2 * c, 2, count),
           is_alone ? Vec{} : E::gather(second + 2 * c, 2, count));
    }
  }
}

// A copy, if the panel has several groups and they do not lie apart yet.
Panel in_groups(Scratch& scratch, const Panel& panel) {
  if (panel.steps.pitch <= kPassCols) return panel;
  const Matrix words = panel.steps.matrix();
  Panel copy = pack_in_groups(words, false, room_for_groups(scratch, words.rows, words.cols));
  copy.paired = panel.paired;
  return copy;
}

}  // namespace

Panel as_panel(const Tile& source, bool paired) {
  const Tile tile = source;
  if constexpr (kHasPairDot) {
    if (paired) {
      for (int64_t r = 0; r < tile.rows; r += 2) {
        for (int64_t c = 0; c < tile.cols; c += kLanes) {
          const Vec second = r + 1 < tile.rows ? load(tile.row(r + 1) + c) : Vec{};
          store(tile.row(r / 2) + c, pair(load(tile.row(r) + c), second));
        }
      }
      return {tile.slice_rows(0, ceil_div(tile.rows, 2)), true};
    }
  }
  return {tile, false};
}

Panel pack(const Matrix& from, bool paired, const Tile& room) {
  const auto [source, ready] = steps_of(from, paired);
  const Tile tile = room.shaped(source.rows, source.cols);
  read(source, tile);
  return ready ? Panel{tile, paired} : as_panel(tile, paired);
}

Tile room_for_groups(Scratch& scratch, int64_t rows, int64_t cols) {
  return Tile::allocate(scratch, ceil_div(cols, kPassCols) * rows, least(cols, kPassCols));
}

Panel pack_in_groups(const Matrix& from, bool paired, const Tile& room) {
  const auto [source, ready] = steps_of(from, paired);
  Panel panel = {
      {room.data, source.rows, source.cols, room.pitch}, paired, source.rows * room.pitch};
  const auto group = [&](int64_t c) { return panel.group_at(c).slice_cols(0, kPassCols); };
  // Dense rows are read across the groups, a few at a time and with the next few on their way.
  const int64_t rows = source.rows_are_dense() ? 16 : source.rows;
  const bool joins = paired && source.dtype == DType::BFloat16 && source.rows_are_dense();
  for (int64_t r = 0; r < source.rows; r += rows) {
    Prefetcher ahead;
    ahead.add(source.slice_rows(r + rows, rows));
    ahead.finish();
    for (int64_t c = 0; c < source.cols; c += kPassCols) {
      const Matrix part = source.slice_rows(r, rows).slice_cols(c, kPassCols);
      (joins ? read_pairs : read)(part, group(c).slice_rows(r >> joins, rows));
    }
  }
  if (paired && !ready) {
    for (int64_t c = 0; c < source.cols && !joins; c += kPassCols) as_panel(group(c), paired);
    panel.steps.rows = ceil_div(source.rows, 2);
  }
  return panel;
}

Matrix as_words(const Matrix& left, bool paired, const Tile& room) {
  if (rows_are_words(left, paired)) return rows_as_words(left, paired);
  if (paired || !left.rows_are_dense()) return pack(left.transposed(), paired, room).as_left();
  const Tile tile = room.shaped(left.rows, left.cols);
  read(left, tile);
  return tile.matrix();
}

Matrix as_words(const Tile& left, bool paired, const Tile& room) {
  if (!paired) return left.matrix();
  const Matrix halves = {room.matrix().data, DType::BFloat16, left.rows,
                         left.pitch,         2 * left.pitch,  2};
  write(left, halves);
  return rows_as_words(halves, true).slice_cols(0, ceil_div(left.cols, 2));
}

void multiply_words(const Matrix& left, const Panel& panel, const Tile& out, Into into,
                    Prefetcher& ahead) {
  constexpr auto kShapes = std::make_integer_sequence<int, kStripRows * kMaxVectors>{};
  // As many whole strips as fit, and then the rest, in each direction.
  const auto whole_or_rest = [](int64_t size, int64_t unit) {
    return size < unit ? size : size / unit * unit;
  };
  for (int64_t r = 0, rows; r < out.rows; r += rows) {
    rows = whole_or_rest(out.rows - r, kStripRows);
    for (int64_t c = 0, cols; c < out.cols; c += cols) {
      cols = whole_or_rest(ceil_div(out.cols - c, kLanes), kMaxVectors) * kLanes;
      const int64_t height = least(rows, kStripRows), vectors = least(cols / kLanes, kMaxVectors);
      const Strips strips = panel.paired ? strips_for<kHasPairDot>(height, vectors, kShapes)
                                         : strips_for<false>(height, vectors, kShapes);
      strips(left.slice_rows(r, rows), panel.group_at(c), panel.group_pitch,
             out.slice_rows(r, rows).slice_cols(c, cols), into, ahead);
    }
  }
}

void multiply(const Matrix& left, const Panel& given, const Tile& out, Into into) {
  Scratch scratch;
  const Panel panel = in_groups(scratch, given);
  // Blocks follow the dense direction, so that each cache line is fetched once.
  const int64_t rows = left.rows_are_dense() ? kStripRows : 16 * kStripRows;
  const int64_t depth = left.rows_are_dense() ? left.cols : 128 << panel.paired;
  // As fast as the arithmetic uses it up: a strip makes several passes over a wide panel.
  const int64_t passes = ceil_div(out.cols, kPassCols);
  const int64_t dose =
      ceil_div(kStripRows * kStepsPerFetch * (size_of(left.dtype) << panel.paired), passes);
  const Tile room = Tile::allocate(scratch, round_up(rows, kLanes), depth);
  for (int64_t d = 0; d < left.cols; d += depth, into = Into::Add) {
    const Matrix band = left.slice_cols(d, depth);
    for (int64_t r = 0; r < left.rows; r += rows) {
      const Matrix next = r + rows < left.rows
                              ? band.slice_rows(r + rows, rows)
                              : left.slice_cols(d + band.cols, depth).slice_rows(0, rows);
      Prefetcher ahead(dose);
      ahead.add(next);
      multiply_words(as_words(band.slice_rows(r, rows), panel.paired, room),
                     panel.slice_depth(d, depth), out.slice_rows(r, rows), into, ahead);
    }
  }
}

}  // namespace tk::cpu::TK_ISA
