// A qemu plugin. It counts the instructions that all threads run in each block of code, in the file
// $LODSERVE_COUNTS, which another process may read meanwhile. That process also gives it its size.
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

// The count of the first record is the number of records after it.
struct Record {
  void* host_address;
  uint64_t length;
  std::atomic<uint64_t> count;
};

Record* records;
size_t capacity;

void on_run(unsigned, void* record) { ++static_cast<Record*>(record)->count; }

void on_translation(Id, Block* block) {
  const size_t index = ++records->count;
  if (index >= capacity) abort();
  records[index].host_address = qemu_plugin_insn_haddr(qemu_plugin_tb_get_insn(block, 0));
  records[index].length = qemu_plugin_tb_n_insns(block);
  qemu_plugin_register_vcpu_tb_exec_cb(block, on_run, 0, &records[index]);
}

}  // namespace

extern "C" int qemu_plugin_install(Id id) {
  const int file = open(getenv("LODSERVE_COUNTS"), O_RDWR);
  const size_t size = lseek(file, 0, SEEK_END);
  void* const mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapped == MAP_FAILED) return 1;
  close(file);
  records = static_cast<Record*>(mapped);
  capacity = size / sizeof(Record);
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  return 0;
}
