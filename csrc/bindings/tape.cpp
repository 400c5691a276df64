#include "tape.h"

#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace tk::tape {
namespace {

struct Tape {
  std::vector<std::pair<std::function<void(int64_t)>, int64_t>> calls;  // and their sequences
  std::vector<Tensor> operands;
};

struct Shelf {
  std::mutex lock;
  std::map<int64_t, std::shared_ptr<Tape>> tapes;
  int64_t next = 0;
};

// Never destroyed, since its tensors cannot be freed once Python has shut down.
Shelf& shelf = *new Shelf;
thread_local std::shared_ptr<Tape> recording;

// The caller's copy outlives the lock, so that no tensor is freed under it: that takes Python's.
std::shared_ptr<Tape> find(int64_t tape, bool remove) {
  const std::scoped_lock guard(shelf.lock);
  require(shelf.tapes.contains(tape), "tape ", tape, " does not exist");
  const std::shared_ptr<Tape> found = shelf.tapes[tape];
  if (remove) shelf.tapes.erase(tape);
  return found;
}

}  // namespace

void begin() { recording = std::make_shared<Tape>(); }

int64_t end() {
  require(is_recording(), "no tape has begun");
  const std::scoped_lock guard(shelf.lock);
  shelf.tapes[shelf.next] = std::move(recording);
  return shelf.next++;
}

void replay(int64_t tape, int64_t batch, int64_t live) {
  require(live > 0 && live <= batch, "live must be 1 to ", batch);
  const std::shared_ptr<Tape> found = find(tape, false);
  for (const auto& [work, sequences] : found->calls) work(sequences == batch ? live : sequences);
}

void drop(int64_t tape) { find(tape, true); }

bool is_recording() { return recording != nullptr; }

void add(std::function<void(int64_t)> work, std::initializer_list<const Operand*> operands) {
  recording->calls.emplace_back(std::move(work), (*operands.begin())->size(0));
  keep(operands);
}

void keep(std::initializer_list<const Operand*> operands) {
  if (!is_recording()) return;
  for (const Operand* operand : operands) {
    if (*operand) recording->operands.push_back(operand->tensor());
  }
}

}  // namespace tk::tape
