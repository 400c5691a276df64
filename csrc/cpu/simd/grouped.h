// Products in which each expert takes its own rows of the sorted choices, built on gemm.h and
// stream.h. Threads never split a sum, so no result depends on how many there are.
#pragma once

#include "../choices.h"
#include "partition.h"

namespace tk::cpu::TK_ISA {

// A matrix in scratch space.
Matrix room_for(Scratch& scratch, DType dtype, int64_t rows, int64_t cols);

// Some neighbouring experts, and their rows, which are counted from its first. The work goes wave
// by wave, so that what one product hands the next stays in the last-level cache.
struct Wave {
  Wave(const Experts& mixture, const Choices& choices, int64_t first_expert);

  TK_INLINE bool is_last() const { return experts.end() == mixture.w_in.heads; }
  TK_INLINE Span rows_of(int64_t expert) const {
    const int32_t* starts = choices.starts + expert;
    return {starts[0] - rows.first, starts[1] - starts[0]};
  }
  TK_INLINE int64_t token_in(int64_t row) const {
    return choices.choice_in_row[rows.first + row] / mixture.indices.cols;
  }
  // A row's own element of a [token, choice] matrix.
  TK_INLINE Matrix element_of(const Matrix& m, int64_t row) const {
    const int64_t choice = choices.choice_in_row[rows.first + row] % mixture.indices.cols;
    return m.slice_rows(token_in(row), 1).slice_cols(choice, 1);
  }
  TK_INLINE float weight_of(int64_t row) const {
    return read_one(element_of(mixture.weights, row), 0, 0);
  }

  const Experts& mixture;
  const Choices& choices;
  Span experts, rows;
};

// There is at least one, even with no expert.
template <class Work>
TK_INLINE void each_wave(const Experts& mixture, const Work& work) {
  Scratch scratch;
  const Choices choices(scratch, mixture.indices, mixture.w_in.heads);
  for (int64_t first = 0;;) {
    const Wave wave(mixture, choices, first);
    work(wave);
    if (wave.is_last()) return;
    first = wave.experts.end();
  }
}

// An operand with a row for each of a wave's. A task makes the block that it needs, in its cache.
class WaveRows {
 public:
  virtual Matrix block(Scratch& scratch, Span rows, Span cols) const = 0;
};

class StoredRows : public WaveRows {
 public:
  TK_INLINE explicit StoredRows(const Matrix& stored) : stored_(stored) {}
  Matrix block(Scratch& scratch, Span rows, Span cols) const override;

 private:
  const Matrix stored_;
};

// Each row's token, which is multiplied by the choice's weight if `weighted`.
class GatheredRows : public WaveRows {
 public:
  TK_INLINE GatheredRows(const Wave& wave, const Matrix& tokens, bool weighted)
      : wave_(wave), tokens_(tokens), weighted_(weighted) {}
  Matrix block(Scratch& scratch, Span rows, Span cols) const override;

 private:
  const Wave& wave_;
  const Matrix tokens_;
  const bool weighted_;
};

// out[row, :] = input[row, :] * weights[expert]^T + biases[expert, :], which may be absent.
void multiply_groups(const Wave& wave, const WaveRows& input, const View& weights,
                     const Matrix& biases, const Matrix& out);

// The gradients of those weights and biases, where they are present.
void layer_gradients(const Wave& wave, const WaveRows& grad_out, const WaveRows& input,
                     const View& grad_weights, const Matrix& grad_biases);

// Adds up each token's rows in float32 and in their order. The last wave writes the sums, with
// `residual`.
class TokenSums {
 public:
  TokenSums(Scratch& scratch, const Matrix& residual, const Matrix& out);
  void add(const Wave& wave, const Tile& rows, bool weighted) const;

 private:
  const Matrix residual_, out_;
  const Tile sums_;
};

}  // namespace tk::cpu::TK_ISA
