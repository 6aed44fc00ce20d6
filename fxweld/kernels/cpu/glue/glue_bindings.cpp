// The out variants of pointwise, route, dispatch, combine and add_lora.
#include "glue/glue.h"
#include "runtime/launch.h"

namespace fxweld {
namespace {

Strided broadcast_to(const MaybeTensor& tensor, const char* name, const Tensor& out) {
  if (!tensor) return {};
  require(tensor->is_cpu() && tensor->dim() <= out.dim(), name, "has the wrong device or shape");
  Strided found{const_cast<void*>(tensor->const_data_ptr()), dtype_of(*tensor, name)};
  found.size.fill(1);
  for (int64_t back = 1; back <= tensor->dim(); ++back) {
    const int64_t size = tensor->size(tensor->dim() - back);
    require(size == 1 || size == out.size(out.dim() - back), name, "must broadcast to out");
    found.size.end()[-back] = size, found.stride.end()[-back] = size == 1 ? 0 : tensor->stride(tensor->dim() - back);
  }
  return found;
}

// Removes and returns the text up to the next mark.
std::string_view until(char mark, std::string_view& text) {
  const std::string_view found = text.substr(0, text.find(mark));
  text.remove_prefix(std::min(found.size() + 1, text.size()));
  return found;
}

void pointwise_out(const Tensor& x, const MaybeTensor& second, const MaybeTensor& third, const MaybeTensor& fourth,
                   const std::string& program, const std::vector<double>& constants, const Tensor& out) {
  require(out.dim() <= Strided::kMostAxes && out.is_contiguous(), "out", "must be contiguous, with at most 5 axes");
  const MaybeTensor given[] = {x, second, third, fourth};
  Pointwise p{.out = broadcast_to(out, "out", out)};
  p.out.data = out.mutable_data_ptr();
  for (int i = 0; i < kMostOperands; ++i) p.operands[i] = broadcast_to(given[i], "an operand", out);
  Step steps[kMostSteps];
  int64_t count = 0;
  for (std::string_view rest = program; !rest.empty(); ++count) {
    require(count < kMostSteps, "program", "has too many steps");
    std::string_view words = until(',', rest);
    const std::string_view name = until(':', words);
    const auto place = [&](int64_t bound) {
      const std::string_view digits = until(':', words);
      int64_t found = -1;
      std::from_chars(digits.begin(), digits.end(), found);
      require(0 <= found && found < bound, "program", "names a value that it lacks");
      return found;
    };
    if (name == "constant") {
      steps[count] = {.constant = float(constants[place(constants.size())])};
      continue;
    }
    Step& step = steps[count] = {find_function(name), place(kMostOperands + count)};
    step.second = words.empty() ? step.first : place(kMostOperands + count);
    require(step.function, "program", "names a function that has no CPU kernel");
    for (const int64_t read : {step.first, step.second}) {
      require(read >= kMostOperands || given[read], "program", "names a value that it lacks");
    }
  }
  require(count, "program", "is empty");
  p.steps = {steps, size_t(count)};
  run(p);
}

Strided result(const std::vector<Tensor>& results, size_t place, ScalarType type, Sizes expected) {
  require(place < results.size() && results[place].is_contiguous(), "out", "must have each result, contiguous");
  return written(results[place], "out", type, expected);
}

void route_out(const Tensor& logits, int64_t count, bool normalize, bool wide, const std::vector<Tensor>& results) {
  Route r{.logits = strided(logits, "logits", logits.scalar_type(), {kAny, kAny}), .normalize = normalize};
  require(0 < count && count <= r.logits.size[1], "count", "must be from 1 to the number of experts");
  r.weights = result(results, 0, wide ? ScalarType::Float : logits.scalar_type(), {r.logits.size[0], count});
  r.ids = result(results, 1, ScalarType::Long, {r.logits.size[0], count});
  run(r);
}

void dispatch_out(const Tensor& x, const Tensor& ids, int64_t count, int64_t experts,
                  const std::vector<Tensor>& results) {
  require(count > 0 && experts > 0, "count", "and experts must be positive");
  Dispatch d{.x = strided(x, "x", x.scalar_type(), {kAny, kAny})};
  const int64_t rows = d.x.size[0] * count;
  d.ids = strided(ids, "ids", ScalarType::Long, {rows});
  d.rows = result(results, 0, x.scalar_type(), {rows, d.x.size[1]});
  d.offsets = result(results, 1, ScalarType::Int, {experts});
  d.sorted = result(results, 2, ScalarType::Long, {rows});
  d.order = result(results, 3, ScalarType::Long, {rows});
  run(d);
}

void combine_out(const Tensor& x, const Tensor& order, const Tensor& weights, const Tensor& out) {
  const ScalarType type = x.scalar_type();
  Combine c{.weights = strided(weights, "weights", or_float(weights, type), {kAny, kAny, 1})};
  const int64_t rows = c.weights.size[0] * c.weights.size[1];
  c.rows = strided(x, "x", type, {rows, kAny});
  c.out = result({out}, 0, type, {c.weights.size[0], c.rows.size[1]});
  const Strided choices = strided(order, "order", ScalarType::Long, {rows});
  std::vector<int64_t> places(rows, -1);
  for (int64_t row = 0; row < rows; ++row) places.at(*choices.at<int64_t>(row)) = row;
  c.places = places;
  run(c);
}

void add_lora_out(const Tensor& x, const std::vector<double>& scales, const Tensor& y, const Tensor& a, const Tensor& b,
                  const MaybeTensor& y2, const MaybeTensor& a2, const MaybeTensor& b2, const MaybeTensor& y3,
                  const MaybeTensor& a3, const MaybeTensor& b3, const Tensor& low, const std::vector<Tensor>& results) {
  const ScalarType type = x.scalar_type(), weights = or_float(a, type);
  const MaybeTensor given[][3] = {{y, a, b}, {y2, a2, b2}, {y3, a3, b3}};
  require(!scales.empty() && scales.size() <= std::size(given), "scales", "must have one to three numbers");
  require(results.size() == scales.size(), "out", "must have a tensor for each scale");
  Lora l{dtype_of(x), weights == ScalarType::Float, Operand(x, "x", type, kAny, kAny, kAny)};
  Adapter adapters[std::size(given)];
  int64_t ranks = 0;
  for (size_t i = 0; i < scales.size(); ++i) {
    const auto& [own_y, own_a, own_b] = given[i];
    require(own_y && own_a && own_b, "each scale", "must have a y, an a and a b");
    Adapter& own = adapters[i] = {.scale = float(scales[i]), .first = ranks};
    own.a = Operand(*own_a, "a", weights, kAny, l.x.columns);
    require(0 < own.a.rows && own.a.rows <= kMostRank, "a", "must have a rank from 1 to 256");
    own.b = Operand(*own_b, "b", weights, kAny, own.a.rows);
    own.y = Operand(*own_y, "y", type, l.x.rows, own.b.rows, kAny);
    own.out = output(results[i], "out", type, l.x.rows, own.b.rows, kAny);
    ranks += own.a.rows;
  }
  l.low = output(low, "low", ScalarType::Float, l.x.rows, ranks);
  l.adapters = {adapters, scales.size()};
  run(l);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fxweld, CPU, m) {
  register_launch<pointwise_out>(m, "fxweld::pointwise_out");
  register_launch<route_out>(m, "fxweld::route_out");
  register_launch<dispatch_out>(m, "fxweld::dispatch_out");
  register_launch<combine_out>(m, "fxweld::combine_out");
  register_launch<add_lora_out>(m, "fxweld::add_lora_out");
}

}  // namespace fxweld
