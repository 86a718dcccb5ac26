// The calling thread's CPU mask.
#pragma once

#include <sched.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <vector>

namespace lodserve {

// Returns the reason for a refusal, or an empty string.
inline std::string pin_this_thread(int cpu) {
  if (cpu < 0 || cpu >= CPU_SETSIZE) return std::generic_category().message(EINVAL);
  cpu_set_t mask;
  CPU_ZERO(&mask);
  CPU_SET(cpu, &mask);
  return sched_setaffinity(0, sizeof mask, &mask) == 0 ? ""
                                                       : std::generic_category().message(errno);
}

inline std::vector<int> this_thread_affinity() {
  std::vector<int> cpus;
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) != 0) return cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

}  // namespace lodserve
