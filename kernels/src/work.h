// For kernels whose work depends on their inputs' values, so that no plan can foretell it. They
// get the limit as their last argument: see WORK_LIMIT in plan.py.
#pragma once

#include <atomic>

#include "abi.h"

namespace lodserve {

struct __attribute__((visibility("default"))) TooMuchWork {
  int64_t limit;
};

// The steps that a call's threads have taken between them.
class WorkBudget {
 public:
  WorkBudget(Context& context, int64_t limit) : context_(context), limit_(limit) {}

  Context& context() const { return context_; }
  bool allows(double steps) const { return spent_ + steps <= static_cast<double>(limit_); }

  // Refuses at once what is certain to be spent later.
  void foresee(double steps) const {
    if (!allows(steps)) throw TooMuchWork{limit_};
  }

  void spend(int64_t steps) {
    if ((spent_ += steps) > limit_) throw TooMuchWork{limit_};
  }

 private:
  Context& context_;
  int64_t limit_;
  std::atomic<int64_t> spent_ = 0;
};

// One thread's count, cheap enough for a loop. Now and then it stops a call that is cancelled or
// past its limit. With a `settle` at the end, a refusal does not depend on the number of threads.
class WorkMeter {
 public:
  explicit WorkMeter(WorkBudget& budget) : budget_(budget) {}

  const WorkBudget& budget() const { return budget_; }

  void count(int64_t steps) {
    if ((unsettled_ += steps) < kStepsBetweenChecks) return;
    settle();
    budget_.context().stop_if_cancelled();
  }

  void settle() {
    budget_.spend(unsettled_);
    unsettled_ = 0;
  }

 private:
  static constexpr int64_t kStepsBetweenChecks = 1 << 20;

  WorkBudget& budget_;
  int64_t unsettled_ = 0;
};

}  // namespace lodserve
