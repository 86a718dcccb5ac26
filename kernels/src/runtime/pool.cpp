#include "runtime/pool.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <stdexcept>
#include <thread>
#include <utility>

#include "runtime/affinity.h"

namespace lodserve {
namespace {

constexpr int kAnyClass = -1;

// Waking a worker takes about as long as one part, so a helper must be worth two.
constexpr int64_t kPartsPerWorker = 2;

class PlainContext final : public Context {
  void run_parts(int64_t count, Part part, const void* state) override {
    for (int64_t index = 0; index < count; ++index) part(state, index);
  }
  void stop_if_cancelled() const override {}
};

thread_local Context* worker_context = nullptr;

}  // namespace

// The parts of one job, which its worker and any helpers claim one by one.
struct Pool::Split {
  int64_t count;
  Context::Part part;
  const void* state;
  Job* job;
  std::atomic<int64_t> next = 0;
  int active_helpers = 0;  // Guarded by the pool's mutex, as is error.
  std::exception_ptr error{};
  std::condition_variable helpers_left{};
};

class Pool::Worker final : public Context {
 public:
  Worker(Pool& pool, size_t index) : pool_(pool) {
    status.name = "lodserve-w" + std::to_string(index);
  }

  // Returns whether its mask changed.
  bool serve_on(Core core, std::unique_lock<std::mutex>& lock) {
    if (!has_thread_) {
      if (thread.joinable()) thread.join();
      thread = std::thread([this] { live(); });
      has_thread_ = true;
      status.thread_id = 0;
    }
    if (std::exchange(retired, false)) ++pool_.size_;
    status.core = core;
    const bool moved = settle();
    // By then it is idle, or the pool's first job could go to a slow core.
    started_.wait(lock, [&] { return status.thread_id != 0; });
    return moved;
  }

  void retire() {
    if (std::exchange(retired, true)) return;
    --pool_.size_;
    if (std::exchange(idle, false)) std::erase(pool_.idle_, this);
    wake.notify_one();
  }

  // The job that it runs or helps with, if any.
  const Job* current_job() const {
    return busy_since == Clock::time_point{} ? nullptr : context_job_;
  }

  void run_parts(int64_t count, Part part, const void* state) override {
    split(count, part, state, count / kPartsPerWorker);
  }

  void split(int64_t count, Part part, const void* state, int64_t most_workers) {
    Split shared{count, part, state, context_job_};
    const std::vector<Worker*> helpers = recruit(shared, most_workers);
    work_on(shared, /*yields=*/false);

    std::unique_lock lock(pool_.mutex_);
    for (Worker* helper : helpers) {
      if (helper->offered != &shared) continue;
      helper->offered = nullptr;  // Too late to be of use, but free for the next job.
      if (pool_.queue_.empty() && !helper->job) helper->become_idle();
    }
    shared.helpers_left.wait(lock, [&] { return shared.active_helpers == 0; });
    if (shared.error) std::rethrow_exception(shared.error);
  }

  void stop_if_cancelled() const override {
    if (Clock::now() > context_job_->deadline) throw DeadlineExceeded();
    if (context_job_->cancelled.load(std::memory_order_relaxed)) throw Cancelled();
  }

  // All guarded by the pool's mutex.
  WorkerStatus status;
  Job* job = nullptr;
  Split* offered = nullptr;
  bool idle = false;
  bool retired = true;
  Clock::time_point busy_since{};

  std::condition_variable wake;
  std::thread thread;

 private:
  // The kernel may overwrite a mask when the cpuset changes, so it is read afresh.
  bool settle() {
    const pthread_t handle = thread.native_handle();
    const std::vector<int> before = thread_affinity(handle), own{status.core.cpu};
    const bool astray = pool_.pin_ && before != own;
    status.pin_error = astray ? pin_thread(handle, status.core.cpu) : "";
    status.affinity = astray ? thread_affinity(handle) : before;
    status.pinned = pool_.pin_ && status.affinity == own;
    if (pool_.pin_ && !status.pinned && status.pin_error.empty())
      status.pin_error = "the mask did not hold";
    return status.affinity != before;
  }

  void live() {
    worker_context = this;
    // A thread's first exception allocates its state, and glibc aborts if that fails.
    try {
      throw Cancelled();
    } catch (const Cancelled&) {
    }
    std::unique_lock lock(pool_.mutex_);
    pthread_setname_np(pthread_self(), status.name.c_str());
    status.thread_id = gettid();
    started_.notify_one();
    serve(lock);
    has_thread_ = false;
  }

  void serve(std::unique_lock<std::mutex>& lock) {
    while (true) {
      if (!job && !retired && !pool_.queue_.empty()) {
        job = pool_.queue_.front();
        pool_.queue_.pop_front();
        pool_.has_queue_ = !pool_.queue_.empty();
      }
      if (job) {
        run_job(lock);
      } else if (offered) {
        help(*std::exchange(offered, nullptr), lock);
      } else if (retired || pool_.closed_) {
        return;
      } else {
        become_idle();
        wake.wait(lock);
      }
    }
  }

  void become_idle() {
    if (!retired && !std::exchange(idle, true)) pool_.idle_.push_back(this);
  }

  void run_job(std::unique_lock<std::mutex>& lock) {
    Job& running = *job;
    context_job_ = job;
    busy_since = running.started = Clock::now();
    lock.unlock();
    try {
      stop_if_cancelled();
      running.run(*this);
    } catch (...) {
      running.error = std::current_exception();
    }
    lock.lock();
    job = nullptr;
    ++status.jobs;
    const bool first_finished = pool_.mark_finished(running);
    status.busy += running.finished - std::exchange(busy_since, {});
    // Idle before the signal, so that the caller's next job finds this warm worker.
    if (pool_.queue_.empty() && !offered) become_idle();
    if (first_finished) {
      lock.unlock();
      pool_.signal_finished();
      lock.lock();
    }
  }

  std::vector<Worker*> recruit(Split& shared, int64_t most_workers) {
    std::vector<Worker*> helpers;
    const int64_t wanted = std::min<int64_t>(most_workers, pool_.size()) - 1;
    if (wanted <= 0) return helpers;
    helpers.reserve(wanted);
    {
      std::lock_guard lock(pool_.mutex_);
      // One class only: a part on a slow core would hold up the whole job.
      while (std::ssize(helpers) < wanted) {
        Worker* helper = pool_.take_idle(status.core.core_class);
        if (!helper) break;
        helper->offered = &shared;
        helpers.push_back(helper);
      }
    }
    for (Worker* helper : helpers) helper->wake.notify_one();
    return helpers;
  }

  void help(Split& shared, std::unique_lock<std::mutex>& lock) {
    ++shared.active_helpers;
    context_job_ = shared.job;
    busy_since = Clock::now();
    lock.unlock();
    work_on(shared, /*yields=*/true);
    lock.lock();
    if (shared.next < shared.count && !retired) offered = &shared;
    status.busy += Clock::now() - std::exchange(busy_since, {});
    if (--shared.active_helpers == 0) shared.helpers_left.notify_one();
  }

  // A helper yields to a waiting job between two parts, and comes back after it.
  void work_on(Split& shared, bool yields) {
    try {
      while (!(yields && pool_.has_queue_)) {
        const int64_t index = shared.next++;
        if (index >= shared.count) return;
        stop_if_cancelled();
        shared.part(shared.state, index);
      }
    } catch (...) {
      shared.next = shared.count;
      std::lock_guard lock(pool_.mutex_);
      if (!shared.error) shared.error = std::current_exception();
    }
  }

  Pool& pool_;
  bool has_thread_ = false;
  std::condition_variable started_;
  Job* context_job_ = nullptr;  // The job that this worker runs or helps with.
};

Pool::Pool(const std::vector<Core>& cores, bool pin) : pin_(pin) {
  finished_fd_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (finished_fd_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  try {
    replan(cores);
  } catch (...) {
    close();
    ::close(finished_fd_);
    throw;
  }
}

Pool::~Pool() {
  close();
  ::close(finished_fd_);
}

bool Pool::replan(const std::vector<Core>& cores) {
  if (cores.empty()) throw std::invalid_argument("a pool needs at least one core");
  std::unique_lock lock(mutex_);
  if (closed_) return false;
  idle_.reserve(cores.size());  // So that becoming idle never allocates.
  while (workers_.size() < cores.size()) {
    workers_.push_back(std::make_unique<Worker>(*this, workers_.size()));
  }
  bool moved = false;
  for (size_t index = 0; index < workers_.size(); ++index) {
    if (index < cores.size()) {
      moved |= workers_[index]->serve_on(cores[index], lock);
    } else {
      workers_[index]->retire();
    }
  }
  return moved;
}

void Pool::submit(Job& job) {
  job.submitted = Clock::now();
  std::unique_lock lock(mutex_);
  if (closed_) throw Cancelled();
  if (Worker* worker = take_idle(kAnyClass)) {
    worker->job = &job;
    lock.unlock();
    worker->wake.notify_one();
  } else {
    queue_.push_back(&job);
    has_queue_ = true;
  }
}

void Pool::cancel(Job& job) {
  job.cancelled = true;
  std::lock_guard lock(mutex_);
  if (std::erase(queue_, &job) == 0) return;
  has_queue_ = !queue_.empty();
  job.started = Clock::now();
  job.error = std::make_exception_ptr(Cancelled());
  if (mark_finished(job)) signal_finished();
}

Job* Pool::collect() {
  std::lock_guard lock(mutex_);
  if (first_finished_) return std::exchange(first_finished_, first_finished_->next_finished);
  eventfd_t ignored;
  eventfd_read(finished_fd_, &ignored);
  return nullptr;
}

void Pool::close() {
  {
    std::lock_guard lock(mutex_);
    if (std::exchange(closed_, true)) return;
    for (Job* job : queue_) job->cancelled = true;
    for (auto& worker : workers_) {
      if (worker->job) worker->job->cancelled = true;
      worker->wake.notify_one();
    }
  }
  for (auto& worker : workers_) {
    if (worker->thread.joinable()) worker->thread.join();
  }
}

size_t Pool::queue_depth() {
  std::lock_guard lock(mutex_);
  return queue_.size();
}

std::vector<WorkerStatus> Pool::workers() {
  std::vector<WorkerStatus> statuses;
  std::lock_guard lock(mutex_);
  for (const auto& worker : workers_) {
    const Job* job = worker->current_job();
    if (worker->retired && !job) continue;
    WorkerStatus& status = statuses.emplace_back(worker->status);
    if (!job) continue;
    status.current_target = job->target;
    status.current_task = Clock::now() - worker->busy_since;
    status.busy += status.current_task;
  }
  return statuses;
}

Context& Pool::current_context() {
  static PlainContext plain;
  return worker_context ? *worker_context : plain;
}

void Pool::run_long_parts(int64_t count, Context::Part part, const void* state) {
  if (!worker_context) return current_context().run_parts(count, part, state);
  static_cast<Worker*>(worker_context)->split(count, part, state, count);
}

// The most recently busy idle worker of a class, or of the fastest class that has one.
Pool::Worker* Pool::take_idle(int core_class) {
  if (closed_) return nullptr;
  Worker* best = nullptr;
  for (Worker* worker : idle_) {
    const int own_class = worker->status.core.core_class;
    if (core_class != kAnyClass && own_class != core_class) continue;
    if (!best || own_class <= best->status.core.core_class) best = worker;
  }
  if (best) {
    std::erase(idle_, best);
    best->idle = false;
  }
  return best;
}

// Returns whether the collector needs a signal.
bool Pool::mark_finished(Job& job) {
  job.finished = Clock::now();
  job.next_finished = nullptr;
  (first_finished_ ? last_finished_->next_finished : first_finished_) = &job;
  last_finished_ = &job;
  return first_finished_ == &job;
}

void Pool::signal_finished() const { eventfd_write(finished_fd_, 1); }

}  // namespace lodserve
