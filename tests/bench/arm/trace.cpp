// A qemu plugin. Between two calls of getppid(), it writes each block of code that the calling
// thread runs to the file $LODSERVE_TRACE, as 64 bits: address << 16 | number of instructions.
#include <cstdint>
#include <cstdio>
#include <cstdlib>

// Debian ships no header for these.
extern "C" {
using Id = uint64_t;
struct Block;
size_t qemu_plugin_tb_n_insns(const Block*);
uint64_t qemu_plugin_tb_vaddr(const Block*);
void qemu_plugin_register_vcpu_tb_exec_cb(Block*, void (*)(unsigned, void*), int flags, void*);
void qemu_plugin_register_vcpu_tb_trans_cb(Id, void (*)(Id, Block*));
void qemu_plugin_register_vcpu_syscall_cb(Id, void (*)(Id, unsigned, int64_t));
int qemu_plugin_version = INTERFACE;
}

namespace {

constexpr int64_t kGetppid = 173;

thread_local FILE* trace;

void on_run(unsigned, void* record) {
  if (trace) fwrite_unlocked(&record, sizeof record, 1, trace);
}

void on_translation(Id, Block* block) {
  const uint64_t record = qemu_plugin_tb_vaddr(block) << 16 | qemu_plugin_tb_n_insns(block);
  qemu_plugin_register_vcpu_tb_exec_cb(block, on_run, 0, reinterpret_cast<void*>(record));
}

void on_syscall(Id, unsigned, int64_t number) {
  if (number != kGetppid) return;
  if (trace) {
    if (ferror(trace) || fclose(trace) != 0) abort();
    trace = nullptr;
  } else if (trace = fopen(getenv("LODSERVE_TRACE"), "wb"); !trace) {
    abort();
  }
}

}  // namespace

extern "C" int qemu_plugin_install(Id id) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  qemu_plugin_register_vcpu_syscall_cb(id, on_syscall);
  return 0;
}
