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

  const char* target = "";  // What it works for, to name in a worker's status.
  Clock::time_point deadline = Clock::time_point::max();
  std::atomic<bool> cancelled = false;

  Clock::time_point submitted, started, finished;
  std::exception_ptr error;
  Job* next_finished = nullptr;  // A list of links, as finishing must work with no memory left.
};

struct Core {
  int cpu;
  int core_class;  // 0 is the fastest.
};

struct WorkerStatus {
  std::string name;
  Core core{};
  int thread_id = 0;
  bool pinned = false;
  std::string pin_error;
  std::vector<int> affinity;  // As the kernel reported it after pinning.
  int64_t jobs = 0;
  Clock::duration busy{};
  Clock::duration current_task{};  // Zero when idle.
  std::string current_target;
};

class Pool {
 public:
  // Returns once every worker is pinned, or could not be.
  Pool(const std::vector<Core>& cores, bool pin);
  ~Pool();

  // Moves worker i to cores[i], starts those that are missing, and retires the rest after their
  // jobs. Returns whether any mask had to change. Only the pool's owner calls this and close.
  bool replan(const std::vector<Core>& cores);

  // If it throws, the job was not accepted.
  void submit(Job& job);

  // Takes a waiting job off the queue, or asks a running one to stop. Either way it finishes.
  void cancel(Job& job);

  // Readable from when a job finishes until collect has returned null.
  int finished_fd() const { return finished_fd_; }
  Job* collect();

  // Cancels every job and joins the workers.
  void close();

  size_t size() const { return size_; }
  size_t queue_depth();
  std::vector<WorkerStatus> workers();  // Also the retired ones that are still at work.

  // The calling worker's context, or a plain one on any other thread.
  static Context& current_context();

  // Like that context's run_parts, for parts so long that a single one is worth a helper.
  static void run_long_parts(int64_t count, Context::Part part, const void* state);

 private:
  class Worker;
  struct Split;

  // The caller holds mutex_ for these two.
  Worker* take_idle(int core_class);
  bool mark_finished(Job& job);

  void signal_finished() const;

  const bool pin_;
  std::atomic<size_t> size_ = 0;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Worker>> workers_;  // A retired one stays, without its thread.
  std::vector<Worker*> idle_;  // The most recently busy, whose caches are warmest, comes last.
  std::deque<Job*> queue_;
  std::atomic<bool> has_queue_ = false;  // Helpers read this between parts, without the mutex.
  Job* first_finished_ = nullptr;
  Job* last_finished_ = nullptr;
  int finished_fd_;
  bool closed_ = false;
};

}  // namespace lodserve
