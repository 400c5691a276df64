// The tokens' choices of experts, sorted by expert. Choice j of token t is number t * k + j, and
// its place in the sorted order is its row.
#pragma once

#include "../view.h"
#include "scratch.h"

namespace tk::cpu {

struct Choices {
  // Raises an error for an index that is not one of `experts`.
  Choices(Scratch& scratch, const Matrix& indices, int64_t experts);

  int32_t* starts;  // each expert's first row, and then the count of rows
  int32_t* choice_in_row;
};

}  // namespace tk::cpu
