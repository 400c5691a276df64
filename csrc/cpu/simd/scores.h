// One head of one sequence, and the mask model. Score tiles are [key, query]: with queries along
// the vector lanes, softmax never reduces across a vector.
#pragma once

#include "dropout.h"
#include "functions.h"
#include "partition.h"

namespace tk::cpu::TK_ISA {

// A score tile and a query panel share the L1 cache.
constexpr int64_t kKeyBlock = 96;

TK_INLINE int64_t sequence_count(const AttentionArgs& args) {
  return args.q_starts ? args.q_starts.cols - 1 : args.query.batches;
}

class Head {
 public:
  Head(const AttentionArgs& args, int64_t sequence, int64_t head);

  // This head's rows of a tensor that is laid out like the queries, or like the keys. `later`
  // asks for the head that many further on.
  Matrix of_queries(const View& view, int64_t later = 0) const;
  Matrix of_keys(const View& view) const;
  // The [key, query] block of one that is laid out like the scores.
  Matrix tile_of(const View& view, Span queries, Span keys) const;
  Matrix stats(int64_t later = 0) const;
  // The head's sink as a finished score, or -inf if it has none.
  float sink(int64_t later = 0) const;
  TK_INLINE int64_t query_count() const { return queries_.count; }
  TK_INLINE int64_t key_count() const { return keys_.count; }

  // The keys of `within` that the band and the padding leave to these queries.
  Span visible_keys(Span queries, Span within) const;
  // The same, started on a whole pair. Empty if every one of them is padding.
  Span key_block(Span queries, Span within) const;
  // The first stretch of `within` that has no padding. Empty if all of it is padding.
  Span first_run(Span within) const;
  // Keys or values as a [key, dim] tile. What none of `queries` can see is zero, not garbage.
  Tile read_visible(const Matrix& all, Span queries, Span keys, const Tile& room) const;

  // Reads the boolean mask for a tile into `room`. Returns whether it leaves anything visible.
  bool read_mask(Span queries, Span keys, const Tile& room) const;
  // Masks raw products and adds the bias. Takes the tile that read_mask filled, and overwrites it.
  void finish_scores(const Tile& scores, Span queries, Span keys, const Tile& room) const;
  // The softcap's slope at each raw product, for the backward pass.
  void softcap_slopes(const Tile& products, const Tile& slopes) const;
  // read_mask and finish_scores for a [query, key] tile, whose rows are all the queries of this
  // head and then those of later heads with the same padding. It also hides the lanes past the
  // last key.
  void finish_score_rows(const Tile& scores, Span keys) const;

  const Dropout dropout;
  // A finished score s weighs 2^((s - max) * exponent_scale). The scale is folded in here when it
  // can be. A bias is added in natural units, where the lowest float does not overflow.
  const float exponent_scale;

 private:
  bool is_real(int64_t key) const;
  // What the boolean mask leaves of a tile, as far as its summary tells.
  Coverage coverage(Span queries, Span keys) const;
  // Subtracts ALiBi's penalty from a row of `count` biases, whose first lies `distance` away.
  void add_alibi(float* biases, int64_t count, int64_t distance, int64_t head) const;
  // Whether the eight keys from `key` on are all real, or all padding. It may miss that they are.
  bool eight_are(bool real, int64_t key) const;
  // The first key from `key` on that is not so, or `end`.
  int64_t skip(bool real, int64_t key, int64_t end) const;

  const AttentionArgs& args_;
  int64_t sequence_, batch_, head_;  // packed sequences share one batch
  Span queries_, keys_;
  Matrix key_mask_;
  int64_t first_key_, end_key_;  // the keys outside are all padding
  int64_t shift_;                // query i stands at key i + shift_
  int64_t low_, high_;           // query i sees keys i + low_ to i + high_
};

}  // namespace tk::cpu::TK_ISA
