// The CPU implementations of the out-variant ops. They are registered through torch's stable ABI,
// whose headers compile in a third of the time of ATen's, and they check every argument before a
// kernel sees a pointer.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <cstring>
#include <map>
#include <mutex>

#include "attention/bindings.h"
#include "matmul/fused_bindings.h"
#include "matmul/quant_bindings.h"
#include "runtime/sequence.h"
#include "training/bindings.h"

namespace fxweld {

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  if (Team::led) return Team::led->share(count, grain, body);
  torch::stable::parallel_for(0, count, grain, body);
}

int64_t thread_count() { return torch::stable::get_num_threads(); }

namespace {

template <auto kFunction>
constexpr Launch launch(const char* name) {
  return {name, bind<kFunction>, boxed<kFunction>};
}

// These ops can also run as steps of a sequence.
constexpr Launch kLaunches[] = {
    launch<linear_fused_out<DenseProjection>>("fxweld::linear_fused_out"),
    launch<linear_fused_out<PackedProjection>>("fxweld::packed_linear_fused_out"),
    launch<linear_fused_out<QuantProjection>>("fxweld::quant_linear_fused_out"),
    launch<gated_mlp_fused_out<DenseProjection>>("fxweld::gated_mlp_fused_out"),
    launch<gated_mlp_fused_out<QuantProjection>>("fxweld::quant_gated_mlp_fused_out"),
    launch<attention_out<Tensor>>("fxweld::attention_out"),
    launch<rotary_out>("fxweld::rotary_out"),
};

void sequence_out(std::vector<Tensor>& read, const std::vector<Tensor>& written,
                  const std::string& program) {
  read.insert(read.end(), written.begin(), written.end());
  Plan(program, std::move(read), kLaunches, false).run({}, {});
}

// The plans by their numbers. They are never destroyed at exit, when their tensors may be gone.
std::mutex plans_lock;
auto& plans = *new std::map<int64_t, std::shared_ptr<Plan>>;
int64_t plan_count = 0;

void prepare_plan(StableIValue* stack, uint64_t, uint64_t) {
  Arguments in(stack);
  const auto tensors = in.next<std::vector<Tensor>>();
  const auto program = in.next<std::string>();
  const auto plan = std::make_shared<Plan>(program, tensors, kLaunches, in.next<bool>());
  const std::lock_guard guard(plans_lock);
  plans[++plan_count] = plan;
  stack[0] = torch::stable::detail::from(plan_count);
}

std::shared_ptr<Plan> find_plan(int64_t number, bool forget) {
  const std::lock_guard guard(plans_lock);
  require(plans.contains(number), "plan", "is unknown");
  return forget ? plans.extract(number).mapped() : plans[number];
}

void run_plan(int64_t number, const std::vector<Tensor>& inputs, const std::vector<int64_t>& numbers) {
  find_plan(number, false)->run(inputs, numbers);
}

void release_plan(int64_t number) { find_plan(number, true); }

}  // namespace

// A plan may be run with no tensor, by which a device could be chosen.
STABLE_TORCH_LIBRARY_IMPL(fxweld, CompositeExplicitAutograd, m) {
  m.impl("prepare_plan", prepare_plan);
  m.impl("run_plan", boxed<run_plan>);
  m.impl("release_plan", boxed<release_plan>);
}

STABLE_TORCH_LIBRARY_IMPL(fxweld, CPU, m) {
  for (const Launch& each : kLaunches) m.impl(each.name + std::strlen("fxweld::"), each.boxed);
  m.impl("sequence_out", boxed<sequence_out>);
  m.impl("linear_out", boxed<linear_out>);
  m.impl("packed_linear_out", boxed<packed_linear_out>);
  m.impl("gated_mlp_out", boxed<gated_mlp_out>);
  m.impl("experts_out", boxed<experts_out>);
  m.impl("quant_linear_out", boxed<quant_linear_out>);
  m.impl("quant_gated_mlp_out", boxed<quant_gated_mlp_out>);
  m.impl("attention_out.Tensor", boxed<attention_tensor_out>);
  m.impl("attention_forward_out", boxed<attention_out<std::vector<Tensor>>>);
  m.impl("multiply_step", boxed<multiply_step>);
  m.impl("gate_step", boxed<gate_step>);
  m.impl("gate_backward_step", boxed<gate_backward_step>);
  m.impl("loss_step", boxed<loss_step>);
  m.impl("loss_backward_step", boxed<loss_backward_step>);
}

}  // namespace fxweld
