// The one executor: a thread per chosen core. It knows nothing of Python.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "abi.h"

namespace lodserve {

using Clock = std::chrono::steady_clock;

struct Cancelled : std::exception {};
struct DeadlineExceeded : std::exception {};

// The submitter owns a job, and keeps it until Pool::collect returns it.
struct Job {
  virtual ~Job() = default;
  virtual void run(Context& context) = 0;

  Clock::time_point deadline = Clock::time_point::max();
  std::atomic<bool> cancelled = false;

  Clock::time_point submitted, started, finished;
  std::exception_ptr error;
};

struct Core {
  int cpu;
  int core_class;  // 0 is the fastest.
};

struct WorkerStatus {
  std::string name;
  Core core;
  int thread_id = 0;
  bool pinned = false;
  std::string pin_error;
  std::vector<int> affinity;  // As the kernel reported it after pinning.
  int64_t jobs = 0;
  Clock::duration busy{};
  Clock::duration current_task{};  // Zero when idle.
};

class Pool {
 public:
  // Returns once every worker has pinned itself, or failed to.
  Pool(const std::vector<Core>& cores, bool pin);
  ~Pool();

  void submit(Job& job);

  // Takes a waiting job off the queue, or asks a running one to stop. Either way it finishes.
  void cancel(Job& job);

  // Readable while finished jobs wait to be collected.
  int finished_fd() const { return finished_fd_; }
  std::vector<Job*> collect();

  // Cancels every job and joins the workers.
  void close();

  size_t queue_depth();
  std::vector<WorkerStatus> workers();

  // The calling worker's context, or a plain one on any other thread.
  static Context& current_context();

 private:
  class Worker;
  struct Split;

  // The caller holds mutex_ for these two.
  Worker* take_idle(int core_class);
  bool mark_finished(Job& job);

  void signal_finished() const;

  std::mutex mutex_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::vector<Worker*> idle_;  // The most recently busy, whose caches are warmest, comes last.
  std::deque<Job*> queue_;
  std::vector<Job*> finished_;
  int finished_fd_;
  bool closed_ = false;
};

}  // namespace lodserve
