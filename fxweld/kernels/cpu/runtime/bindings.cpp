// The CPU implementations of the out-variant ops. They are registered through torch's stable ABI,
// whose headers compile in a third of the time of ATen's, and they check every argument before a
// kernel sees a pointer.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <map>
#include <mutex>

#include "attention/bindings.h"
#include "matmul/fused_bindings.h"
#include "runtime/sequence.h"
#include "training/bindings.h"

namespace fxweld {

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  if (Team::led) return Team::led->share(count, grain, body);
  torch::stable::parallel_for(0, count, grain, body);
}

int64_t thread_count() { return torch::stable::get_num_threads(); }

// Nothing here is destroyed at exit, when the plans' tensors may be gone.
static std::mutex tables_lock;
static auto& launches = *new std::vector<Launch>;
static auto& plans = *new std::map<int64_t, std::shared_ptr<Plan>>;
static int64_t plan_count = 0;

void add_launch(Launch launch) {
  const std::lock_guard guard(tables_lock);
  launches.push_back(launch);
}

Launch find_launch(std::string_view name) {
  const std::lock_guard guard(tables_lock);
  const auto found = std::ranges::find(launches, name, &Launch::name);
  require(found != launches.end(), "program", "names an op that no sequence runs");
  return *found;
}

namespace {

void sequence_out(std::vector<Tensor>& read, const std::vector<Tensor>& written,
                  const std::string& program) {
  read.insert(read.end(), written.begin(), written.end());
  Plan(program, std::move(read), false).run({}, {});
}

void prepare_plan(StableIValue* stack, uint64_t, uint64_t) {
  Arguments in(stack);
  const auto tensors = in.next<std::vector<Tensor>>();
  const auto program = in.next<std::string>();
  const auto plan = std::make_shared<Plan>(program, tensors, in.next<bool>());
  const std::lock_guard guard(tables_lock);
  plans[++plan_count] = plan;
  stack[0] = torch::stable::detail::from(plan_count);
}

std::shared_ptr<Plan> find_plan(int64_t number, bool forget) {
  const std::lock_guard guard(tables_lock);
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
  register_launch<linear_fused_out<DenseProjection>>(m, "fxweld::linear_fused_out");
  register_launch<linear_fused_out<PackedProjection>>(m, "fxweld::packed_linear_fused_out");
  register_launch<gated_mlp_fused_out<DenseProjection>>(m, "fxweld::gated_mlp_fused_out");
  register_launch<gated_mlp_fused_out<PackedProjection>>(m, "fxweld::packed_gated_mlp_fused_out");
  register_launch<attention_out<Tensor>>(m, "fxweld::attention_out");
  register_launch<rotary_out>(m, "fxweld::rotary_out");
  register_launch<norm_out>(m, "fxweld::norm_out");
  register_launch<experts_out>(m, "fxweld::experts_out");
  register_launch<grouped_linear_out>(m, "fxweld::grouped_linear_out");
  m.impl("sequence_out", boxed<sequence_out>);
  m.impl("linear_out", boxed<linear_out>);
  m.impl("packed_linear_out", boxed<packed_linear_out>);
  m.impl("gated_mlp_out", boxed<gated_mlp_out>);
  m.impl("packed_gated_mlp_out", boxed<packed_gated_mlp_out>);
  m.impl("attention_out.Tensor", boxed<attention_tensor_out>);
  m.impl("attention_forward_out", boxed<attention_out<std::vector<Tensor>>>);
  m.impl("norm_backward_out", boxed<norm_backward_out>);
  m.impl("multiply_step", boxed<multiply_step>);
  m.impl("gate_step", boxed<gate_step>);
  m.impl("gate_backward_step", boxed<gate_backward_step>);
  m.impl("loss_step", boxed<loss_step>);
  m.impl("loss_backward_step", boxed<loss_backward_step>);
}

}  // namespace fxweld
