// A qemu plugin. It counts the instructions of each thread by their owner, in the file
// $LODSERVE_COUNTS. Another process makes that file, reads it meanwhile, and names the owners.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>

// Debian ships no header for these.
extern "C" {
using Id = uint64_t;
struct Block;
struct Instruction;
size_t qemu_plugin_tb_n_insns(const Block*);
Instruction* qemu_plugin_tb_get_insn(const Block*, size_t);
void* qemu_plugin_insn_haddr(const Instruction*);
void qemu_plugin_register_vcpu_tb_exec_cb(Block*, void (*)(unsigned, void*), int flags, void*);
void qemu_plugin_register_vcpu_tb_trans_cb(Id, void (*)(Id, Block*));
int qemu_plugin_version = INTERFACE;
}

namespace {

constexpr size_t kOwners = 64, kThreads = 256, kBlocks = 1 << 24;

// Code of owner 0, such as memcpy, counts for the last other owner that its thread has run.
struct Record {
  void* host_address;
  uint32_t length, owner;
};

struct Thread {
  uint64_t id, instructions[kOwners];
};

struct Counts {
  std::atomic<uint64_t> thread_count, block_count;
  Thread threads[kThreads];
  Record blocks[kBlocks];
}* counts;

thread_local Thread* thread;
thread_local uint32_t owner;

void on_run(unsigned, void* data) {
  if (!thread) {
    const size_t index = counts->thread_count++;
    if (index >= kThreads) abort();
    thread = &counts->threads[index];
    thread->id = gettid();
  }
  const Record& record = *static_cast<Record*>(data);
  if (record.owner != 0) owner = record.owner;
  thread->instructions[owner] += record.length;
}

void on_translation(Id, Block* block) {
  const size_t index = counts->block_count++;
  if (index >= kBlocks) abort();
  Record& record = counts->blocks[index];
  record.host_address = qemu_plugin_insn_haddr(qemu_plugin_tb_get_insn(block, 0));
  record.length = qemu_plugin_tb_n_insns(block);
  qemu_plugin_register_vcpu_tb_exec_cb(block, on_run, 0, &record);
}

}  // namespace

extern "C" int qemu_plugin_install(Id id) {
  const int file = open(getenv("LODSERVE_COUNTS"), O_RDWR);
  if (lseek(file, 0, SEEK_END) != sizeof(Counts)) return 1;
  void* const mapped = mmap(nullptr, sizeof(Counts), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapped == MAP_FAILED) return 1;
  close(file);
  counts = static_cast<Counts*>(mapped);
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  return 0;
}
