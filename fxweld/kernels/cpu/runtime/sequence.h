// Runs a program of views and launches, one after another, with no Python between. ops/sequence.py
// and ops/plans.py have its format.
#pragma once

#include "runtime/launch.h"
#include "runtime/team.h"

namespace fxweld {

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

class Plan {
 public:
  Plan(std::string_view program, std::vector<Tensor> given, bool is_one_region)
      : tensors(std::move(given)), is_one_region(is_one_region) {
    for (Arguments in(program, tensors); !in.finished();) {
      const std::string_view name = in.word();
      if (name == "view") {
        tensors.push_back(next_view(in));
      } else if (name == "input") {
        inputs.push_back(tensors.emplace_back());
      } else if (name == "narrow") {
        narrows.push_back({in.next<Tensor>(), in.next<int64_t>(), in.next<int64_t>(), in.next<int64_t>(),
                           tensors.emplace_back()});
      } else {
        const Launch launch = find_launch(name);
        launches.emplace_back(launch.name, launch.bind(in));
      }
    }
  }

  void run(const std::vector<Tensor>& given, const std::vector<int64_t>& numbers) {
    require(given.size() == inputs.size(), "inputs", "must have a tensor for each of the plan's");
    require(!is_running.exchange(true), "plan", "is already running");
    // The inputs are dropped afterwards, so that an idle plan keeps no cache alive.
    struct Running {
      Plan& plan;
      ~Running() {
        for (const Tensor& input : plan.inputs) assign(plan.nothing, input);
        for (const Narrow& narrow : plan.narrows) assign(plan.nothing, narrow.view);
        plan.is_running = false;
      }
    } running{*this};
    for (size_t i = 0; i < given.size(); ++i) assign(given[i], inputs[i]);
    for (const Narrow& narrow : narrows) assign(narrow.of(numbers), narrow.view);
    const auto launch_all = [&] {
      for (const auto& [name, launch] : launches) {
        const Profiled event(name);
        launch();
      }
    };
    is_one_region ? Team::run(launch_all) : launch_all();
  }

 private:
  struct Narrow {
    Tensor whole;
    int64_t axis, start_place, length_place;
    Tensor view;

    Tensor of(const std::vector<int64_t>& numbers) const {
      const int64_t start = numbers.at(start_place), length = numbers.at(length_place);
      const auto own = whole.sizes(), strides = whole.strides();
      std::vector<int64_t> sizes(own.begin(), own.end());
      require(start >= 0 && length >= 0 && length <= sizes.at(axis) - start, "numbers",
              "give a view that leaves its tensor");
      sizes[axis] = length;
      return view_of(whole, start * strides[axis], sizes, {strides.data(), strides.size()});
    }
  };

  std::vector<Tensor> tensors, inputs;
  std::vector<Narrow> narrows;
  std::vector<std::pair<const char*, std::function<void()>>> launches;
  const Tensor nothing;
  const bool is_one_region;
  std::atomic<bool> is_running = false;

  // Copies of a Tensor share one handle, so each launch that holds `to` then sees `from`.
  static void assign(const Tensor& from, const Tensor& to) { aoti_torch_assign_tensors(from.get(), to.get()); }
};

}  // namespace fxweld
