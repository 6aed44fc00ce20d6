// Runs the program of a sequence: views and launches, one after another, with no Python between.
#pragma once

#include "runtime/arguments.h"

namespace fxweld {

struct Launch {
  const char* name;  // as a profiler shows it
  void (*run)(Arguments&);
  void (*boxed)(StableIValue*, uint64_t, uint64_t);
};

class Profiled {
  AtenRecordFunctionHandle event;

 public:
  explicit Profiled(const char* name) {
    TORCH_ERROR_CODE_CHECK(aoti_record_function_start(name, nullptr, nullptr, 0, &event));
  }
  ~Profiled() { aoti_record_function_end(event); }
};

inline Tensor next_view(Arguments& in) {
  const Tensor whole = in.next<Tensor>();
  const int64_t offset = in.next<int64_t>();
  const auto sizes = in.next<std::vector<int64_t>>(), strides = in.next<std::vector<int64_t>>();
  require(whole.is_contiguous() && offset >= 0 && sizes.size() == strides.size(), "program",
          "has a malformed view");
  double last = offset;  // cannot overflow
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    require(sizes[axis] > 0 && strides[axis] >= 0, "program", "has a malformed view");
    last += double(sizes[axis] - 1) * strides[axis];
  }
  require(last < whole.numel(), "program", "has a view that leaves its buffer");
  return view_of(whole, offset, sizes, strides);
}

inline void run_program(std::string_view program, std::vector<Tensor> tensors,
                        std::span<const Launch> launches) {
  for (Arguments in(program, tensors); !in.finished();) {
    const std::string_view name = in.word();
    if (name == "view") {
      tensors.push_back(next_view(in));
      continue;
    }
    const auto launch = std::ranges::find(launches, name, &Launch::name);
    require(launch != launches.end(), "program", "names an op that no sequence runs");
    const Profiled event(launch->name);
    launch->run(in);
  }
}

}  // namespace fxweld
