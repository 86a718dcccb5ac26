// A thread's CPU mask.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <vector>

namespace lodserve {

// Returns the reason for a refusal, or an empty string.
inline std::string pin_thread(pthread_t thread, int cpu) {
  if (cpu < 0 || cpu >= CPU_SETSIZE) return std::generic_category().message(EINVAL);
  cpu_set_t mask;
  CPU_ZERO(&mask);
  CPU_SET(cpu, &mask);
  const int error = pthread_setaffinity_np(thread, sizeof mask, &mask);
  return error ? std::generic_category().message(error) : "";
}

inline std::vector<int> thread_affinity(pthread_t thread) {
  std::vector<int> cpus;
  cpu_set_t mask;
  if (pthread_getaffinity_np(thread, sizeof mask, &mask) != 0) return cpus;
  for (int cpu = 0, left = CPU_COUNT(&mask); left > 0; ++cpu) {
    if (!CPU_ISSET(cpu, &mask)) continue;
    cpus.push_back(cpu);
    --left;
  }
  return cpus;
}

}  // namespace lodserve
