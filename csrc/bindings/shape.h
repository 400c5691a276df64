// A list of sizes or strides. A call handles a dozen, so the usual ranks stay off the heap.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace tk {

class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : Shape(sizes.begin(), sizes.end()) {}
  Shape(const int64_t* first, const int64_t* last) : rank_(last - first) {
    if (rank_ > kInlineRank) spilled_.resize(rank_);
    std::copy(first, last, data());
  }

  int64_t size() const { return rank_; }
  bool empty() const { return rank_ == 0; }
  int64_t* data() { return rank_ > kInlineRank ? spilled_.data() : inline_.data(); }
  const int64_t* begin() const { return rank_ > kInlineRank ? spilled_.data() : inline_.data(); }
  const int64_t* end() const { return begin() + rank_; }
  int64_t& operator[](int64_t i) { return data()[i]; }
  int64_t operator[](int64_t i) const { return begin()[i]; }
  bool operator==(const Shape& other) const { return std::ranges::equal(*this, other); }

 private:
  static constexpr int64_t kInlineRank = 5;

  int64_t rank_ = 0;
  std::array<int64_t, kInlineRank> inline_ = {};
  std::vector<int64_t> spilled_;
};

}  // namespace tk
