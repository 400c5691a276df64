#include "choices.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <string>

namespace tk::cpu {
namespace {

template <class Index>
int64_t load(const char* from) {
  Index index;
  std::memcpy(&index, from, sizeof index);
  return index;
}

}  // namespace

// A counting sort. Each index is read once, so another thread's write to it cannot undo its check.
Choices::Choices(Scratch& scratch, const Matrix& indices, int64_t experts) {
  const int64_t count = indices.rows * indices.cols;
  const auto integers = [&](int64_t n) { return reinterpret_cast<int32_t*>(scratch.floats(n)); };
  starts = integers(experts + 2), choice_in_row = integers(count);
  int32_t* chosen = integers(count);
  std::fill_n(starts, experts + 2, 0);
  for (int64_t choice = 0; choice < count; ++choice) {
    const char* at = indices.at(choice / indices.cols, choice % indices.cols);
    const int64_t expert = indices.dtype == DType::Int32 ? load<int32_t>(at) : load<int64_t>(at);
    if (expert < 0 || expert >= experts) {
      throw std::invalid_argument("expert_indices holds " + std::to_string(expert) +
                                  ", and there are " + std::to_string(experts) + " experts");
    }
    chosen[choice] = expert;
    ++starts[expert + 2];
  }
  // Now starts[e + 1] is where expert e starts, and each row that it takes moves that to its end.
  std::partial_sum(starts, starts + experts + 2, starts);
  for (int64_t choice = 0; choice < count; ++choice) {
    choice_in_row[starts[chosen[choice] + 1]++] = choice;
  }
}

}  // namespace tk::cpu
