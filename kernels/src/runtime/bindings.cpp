#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>

#include "bad_argument.h"
#include "runtime/field_counter.h"
#include "runtime/histogram.h"
#include "runtime/kernel_call.h"
#include "runtime/library.h"
#include "runtime/plans.h"
#include "runtime/pool.h"
#include "work.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace lodserve {
namespace {

double seconds(Clock::duration span) { return std::chrono::duration<double>(span).count(); }

// A kernel, given by name, or a Python callable.
class PythonJob final : public Job {
 public:
  PythonJob(nb::object work, nb::tuple args, std::optional<double> timeout, nb::str name)
      : name_(name) {
    target = name_.c_str();
    if (nb::isinstance<nb::str>(work)) {
      kernel_.emplace(nb::borrow<nb::str>(work), args);
    } else {
      callable_ = work;
      args_ = args;
    }
    constexpr double kLongestTimeout = 1e8;  // Much more would overflow the clock.
    if (timeout && *timeout < kLongestTimeout) {
      const std::chrono::duration<double> span(std::max(*timeout, -1.0));
      deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(span);
    }
  }

  void run(Context& context) override {
    if (kernel_) return (*kernel_)(context);
    nb::gil_scoped_acquire gil;
    callable_(*args_);
  }

  void raise_if_failed() {
    if (error) std::rethrow_exception(std::exchange(error, nullptr));
  }

 private:
  std::optional<KernelCall> kernel_;
  nb::object callable_, args_;
  nb::str name_;
};

// Holds a reference to each job for as long as a worker may touch it.
class PythonPool : public Pool {
 public:
  PythonPool(const std::vector<std::pair<int, int>>& cores, bool pin)
      : Pool(as_cores(cores), pin) {}

  ~PythonPool() {
    close_without_gil();
    while (!collect_released().is_none()) {
    }
  }

  void submit_held(nb::handle_t<PythonJob> job) {
    submit(nb::cast<PythonJob&>(job));
    job.inc_ref();
  }

  nb::object collect_released() {
    Job* job = collect();
    if (!job) return nb::none();
    nb::object object = nb::find(static_cast<PythonJob*>(job));
    object.dec_ref();
    return object;
  }

  bool replan_pairs(const std::vector<std::pair<int, int>>& cores) {
    return replan(as_cores(cores));
  }

  void close_without_gil() {
    nb::gil_scoped_release released;
    close();
  }

 private:
  static std::vector<Core> as_cores(const std::vector<std::pair<int, int>>& pairs) {
    std::vector<Core> cores;
    for (const auto& [cpu, core_class] : pairs) cores.push_back({cpu, core_class});
    return cores;
  }
};

void call_kernel(nb::str name, nb::tuple args) {
  const KernelCall call(name, args);
  nb::gil_scoped_release released;
  call(Pool::current_context());
}

void run_parts(int64_t count, nb::callable work) {
  const Context::Part part = [](const void* state, int64_t index) {
    nb::gil_scoped_acquire gil;
    (*static_cast<const nb::callable*>(state))(index);
  };
  nb::gil_scoped_release released;
  Pool::run_long_parts(count, part, &work);
}

// A writable buffer over a new bytes object. grpcio sends nothing but real bytes, so a reply is
// filled in through this before anyone else sees it.
struct BlankBytes {
  explicit BlankBytes(size_t size) : bytes(nb::steal(PyBytes_FromStringAndSize(nullptr, size))) {
    if (!bytes.is_valid()) throw nb::python_error();
  }

  static int get_buffer(PyObject* self, Py_buffer* view, int flags) {
    PyObject* object = nb::inst_ptr<BlankBytes>(self)->bytes.ptr();
    return PyBuffer_FillInfo(view, self, PyBytes_AS_STRING(object), PyBytes_GET_SIZE(object),
                             /*readonly=*/0, flags);
  }

  static inline const PyType_Slot kSlots[] = {
      {Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {}};

  nb::object bytes;
};

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void raise_lodserve_error(const char* name, const char* message) {
  PyErr_SetString(nb::module_::import_("lodserve_proto.errors").attr(name).ptr(), message);
}

}  // namespace
}  // namespace lodserve

NB_MODULE(_native, module) {
  using namespace lodserve;

  // Python frees some cycles only after this module, and the warning would break a JSON log.
  nb::set_leak_warnings(false);

  nb::register_exception_translator([](const std::exception_ptr& error, void*) {
    try {
      std::rethrow_exception(error);
    } catch (const Cancelled&) {
      raise_lodserve_error("CancelledError", "the call was cancelled");
    } catch (const TooMuchWork& work) {
      const std::string message =
          "the call takes too many steps of work, more than --max-work allows (" +
          std::to_string(work.limit) + ")";
      raise_lodserve_error("TooLargeError", message.c_str());
    } catch (const BadArgument& bad) {
      raise_lodserve_error("InvalidArgumentError", bad.message.c_str());
    } catch (const DeadlineExceeded&) {
      raise_lodserve_error("DeadlineExceededError", "the deadline passed before the work was done");
    }
  });

  bind_plans(module);
  module.def("supported_isas", supported_isas);
  module.def("open_library", open_library, "path"_a);
  module.def("call_kernel", call_kernel, "name"_a, "args"_a);
  module.def("run_parts", run_parts, "count"_a, "work"_a);
  module.def("stop_if_cancelled", [] { Pool::current_context().stop_if_cancelled(); });

  nb::class_<PythonJob>(module, "Job")
      .def(nb::init<nb::object, nb::tuple, std::optional<double>, nb::str>(), "work"_a, "args"_a,
           "timeout"_a.none(), "target"_a)
      .def("raise_if_failed", &PythonJob::raise_if_failed)
      .def_prop_ro("queue_seconds",
                   [](const PythonJob& job) { return seconds(job.started - job.submitted); })
      .def_prop_ro("compute_seconds",
                   [](const PythonJob& job) { return seconds(job.finished - job.started); });

  nb::class_<WorkerStatus>(module, "WorkerStatus")
      .def_ro("name", &WorkerStatus::name)
      .def_ro("thread_id", &WorkerStatus::thread_id)
      .def_ro("pinned", &WorkerStatus::pinned)
      .def_ro("pin_error", &WorkerStatus::pin_error)
      .def_ro("affinity", &WorkerStatus::affinity)
      .def_ro("current_target", &WorkerStatus::current_target)
      .def_ro("jobs", &WorkerStatus::jobs)
      .def_prop_ro("cpu", [](const WorkerStatus& status) { return status.core.cpu; })
      .def_prop_ro("core_class", [](const WorkerStatus& status) { return status.core.core_class; })
      .def_prop_ro("busy_seconds", [](const WorkerStatus& status) { return seconds(status.busy); })
      .def_prop_ro("current_task_seconds",
                   [](const WorkerStatus& status) { return seconds(status.current_task); });

  nb::class_<PythonPool>(module, "Pool")
      .def(nb::init<const std::vector<std::pair<int, int>>&, bool>(), "cores"_a, "pin"_a)
      .def("replan", &PythonPool::replan_pairs, "cores"_a)
      .def("size", &PythonPool::size)
      .def("submit", &PythonPool::submit_held, "job"_a)
      .def("cancel", [](PythonPool& pool, PythonJob& job) { pool.cancel(job); })
      .def("collect", &PythonPool::collect_released)
      .def("close", &PythonPool::close_without_gil)
      .def("finished_fd", &PythonPool::finished_fd)
      .def("queue_depth", &PythonPool::queue_depth)
      .def("workers", &PythonPool::workers);

  nb::class_<Histogram>(module, "Histogram")
      .def(nb::init<std::vector<double>>(), "upper_bounds"_a)
      .def("observe", &Histogram::observe)
      .def_ro("counts", &Histogram::counts)
      .def_ro("sum", &Histogram::sum);

  nb::class_<FieldCounter>(module, "FieldCounter")
      .def(nb::init<const std::vector<FieldCounter::Row>&, const std::vector<int64_t>&>())
      .def("count", [](const FieldCounter& counter, nb::bytes message) {
        return counter.count(view_of(message));
      });
  module.def("pick_fields",
             [](nb::bytes message, uint16_t numbers, int64_t most) -> std::optional<nb::bytes> {
               const std::optional<std::string> picked =
                   pick_fields(view_of(message), numbers, most);
               if (!picked) return std::nullopt;
               return nb::bytes(picked->data(), picked->size());
             });

  nb::class_<BlankBytes>(module, "BlankBytes", nb::type_slots(BlankBytes::kSlots))
      .def(nb::init<size_t>(), "size"_a)
      .def_ro("bytes", &BlankBytes::bytes);
}
