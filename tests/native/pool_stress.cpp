// Drives the pool at random under ThreadSanitizer, with allocations failing on every thread.
// Usage: pool_stress SECONDS [SEED]

#include <poll.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <new>
#include <random>
#include <set>
#include <thread>

#include "runtime/affinity.h"
#include "runtime/pool.h"

using namespace lodserve;
using namespace std::chrono_literals;

namespace {

thread_local bool out_of_memory = false;

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "broken: %s\n", rule);
  std::_Exit(1);
}

struct PartFailed {};

// Its fields are plain, so the sanitizer sees any hand-over that the pool fails to order.
struct CountingJob final : Job {
  std::vector<int> visits;  // One for each part.
  int64_t failing_part = -1;
  bool starves = false, runs_until_stopped = false;
  int runs = 0;

  void run(Context& context) override {
    ++runs;
    out_of_memory = starves;  // It lasts through the pool's bookkeeping, until the next job.
    while (runs_until_stopped) {
      context.stop_if_cancelled();
      std::this_thread::yield();
    }
    const auto part = [](const void* state, int64_t index) {
      CountingJob& job = **static_cast<CountingJob* const*>(state);
      if (index == job.failing_part) throw PartFailed();
      ++job.visits[index];
      if (index % 4 == 0) std::this_thread::yield();  // Lets helpers in, even on one core.
    };
    CountingJob* self = this;
    if (visits.size() % 2) return context.run_parts(std::ssize(visits), part, &self);
    Pool::run_long_parts(std::ssize(visits), part, &self);
  }

  const char* checked_outcome() const {
    require(runs <= 1, "a job runs at most once");
    require(std::ranges::max(visits) <= 1, "a part runs at most once");
    try {
      if (error) std::rethrow_exception(error);
      require(std::ranges::min(visits) == 1, "a job that succeeds ran every part");
      return "done";
    } catch (const Cancelled&) {
      require(cancelled, "only a cancelled job ends as cancelled");
      return runs ? "stopped" : "dropped";
    } catch (const DeadlineExceeded&) {
      require(finished > deadline, "only a late job ends as late");
      return "late";
    } catch (const PartFailed&) {
      require(failing_part >= 0, "an error stays with its job");
      return "failed";
    } catch (const std::bad_alloc&) {
      require(starves, "a failed allocation stays with its job");
      return "starved";
    }
  }
};

class Driver {
 public:
  explicit Driver(unsigned seed) : random_(seed) {}

  std::map<std::string, int> outcomes;

  // One pool's life, watched from another thread as the metrics are.
  void round() {
    Pool pool(some_cores(), below(2));
    std::jthread watcher([&](std::stop_token stop) {
      while (!stop.stop_requested()) {
        require(!pool.workers().empty(), "a pool always has a worker");
        pool.queue_depth();
        std::this_thread::sleep_for(200us);
      }
    });
    for (int step = 0; step < 300; ++step) {
      const int choice = below(20);
      if (choice < 12) {
        submit(pool);
      } else if (choice < 14 && !jobs_.empty()) {
        pool.cancel(**std::next(jobs_.begin(), below(jobs_.size())));
      } else if (choice == 14) {
        const std::vector<Core> cores = some_cores();
        pool.replan(cores);
        require(pool.size() == cores.size(), "the size follows the plan");
      } else {
        collect_down_to(below(12), pool);
      }
    }
    for (int left = below(8); left > 0; --left) submit(pool);
    pool.close();
    collect_down_to(0, pool);
  }

 private:
  int below(size_t bound) { return static_cast<int>(random_() % bound); }

  std::vector<Core> some_cores() {
    std::vector<Core> cores(1 + below(5));
    for (Core& core : cores) core = {cpus_[below(cpus_.size())], below(4) == 0};
    return cores;
  }

  void submit(Pool& pool) {
    auto job = std::make_unique<CountingJob>();
    job->target = "counting";
    job->visits.resize(below(2) ? 1 : 1 + below(40));
    if (below(10) == 0) job->failing_part = below(job->visits.size());
    job->starves = below(8) == 0;
    job->runs_until_stopped = below(20) == 0;
    if (job->runs_until_stopped || below(10) == 0) job->deadline = Clock::now() + below(2000) * 1us;
    out_of_memory = below(4) == 0;
    try {
      pool.submit(*job);
      out_of_memory = false;
      jobs_.insert(job.release());
    } catch (const std::bad_alloc&) {
      out_of_memory = false;
      ++outcomes["refused"];
    }
  }

  void collect_down_to(size_t most, Pool& pool) {
    while (jobs_.size() > most) {
      pollfd finished{pool.finished_fd(), POLLIN, 0};
      require(poll(&finished, 1, 60'000) == 1, "every job finishes, and is signalled");
      while (auto* job = static_cast<CountingJob*>(pool.collect())) {
        require(jobs_.erase(job) == 1, "a job is collected once");
        ++outcomes[job->checked_outcome()];
        delete job;
      }
    }
  }

  std::mt19937 random_;
  const std::vector<int> cpus_ = thread_affinity(pthread_self());
  std::set<CountingJob*> jobs_;
};

}  // namespace

[[gnu::noinline]] void* operator new(size_t size) {
  if (void* block = out_of_memory ? nullptr : std::malloc(size)) return block;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* block) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, size_t) noexcept { std::free(block); }

int main(int count, char** arguments) {
  require(count > 1, "the first argument is a number of seconds");
  Driver driver(count > 2 ? std::atoi(arguments[2]) : 0);
  const auto end = Clock::now() + std::atoi(arguments[1]) * 1s;
  constexpr size_t kOutcomes = 7;
  // A slow machine may need longer to meet them all.
  while (Clock::now() < end || driver.outcomes.size() < kOutcomes) {
    require(Clock::now() < end + 60s, "every outcome occurs");
    driver.round();
  }
  for (const auto& [outcome, jobs] : driver.outcomes)
    std::printf("%8d %s\n", jobs, outcome.c_str());
}
