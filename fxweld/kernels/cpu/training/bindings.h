// The steps of training.h, as ops. steps.py has their schemas.
#pragma once

#include "matmul/bindings.h"
#include "training/training.h"

namespace fxweld {

inline void multiply_step(const Tensor& a_tensor, const Tensor& b_tensor,
                          const MaybeTensor& addend_tensor, const Tensor& workspace,
                          const Tensor& out_tensor) {
  const Dtype dtype = dtype_of(a_tensor, "a");
  require(dtype != Dtype::Float32, "a", "must be float16 or bfloat16");
  const ScalarType type = a_tensor.scalar_type();
  const Operand a(a_tensor, "a", type, kAny, kAny), b(b_tensor, "b", type, a.columns, kAny);
  const auto own_type = [&](const Tensor& t) {
    return t.scalar_type() == ScalarType::Float ? ScalarType::Float : type;
  };
  const Sums out{output(out_tensor, "out", own_type(out_tensor), a.rows, b.columns),
                 own_type(out_tensor) != type};
  Sums addend;
  if (addend_tensor) {
    const ScalarType own = own_type(*addend_tensor);
    addend = {Operand(*addend_tensor, "addend", own, a.rows, b.columns), own != type};
  }
  const std::span<float> floats = floats_in(workspace, "workspace");
  require(std::ssize(floats) >= kProductWorkspace, "workspace", "is too small");
  multiply(dtype, a, b, addend, out, floats);
}

inline const void* input(const Tensor& tensor, const char* name, ScalarType type, int64_t rows,
                         int64_t columns, int64_t dimensions = 2) {
  require(tensor.is_contiguous(), name, "must be contiguous");
  return Operand(tensor, name, type, rows, columns, dimensions).data;
}

inline void gate_step(const GatingArguments& gating, const Tensor& gate, const Tensor& up,
                      const Tensor& hidden) {
  const ScalarType type = gate.scalar_type();
  const Operand out = output(hidden, "hidden", type, kAny, kAny);
  apply_gating(dtype_of(gate, "gate"), gating,
               input(gate, "gate", type, out.rows, out.columns),
               input(up, "up", type, out.rows, out.columns), out.data, hidden.numel());
}

inline void gate_backward_step(const GatingArguments& gating, const Tensor& gate, const Tensor& up,
                               const Tensor& d_gate, const Tensor& d_up, const Tensor& hidden,
                               bool flat_corners) {
  const ScalarType type = gate.scalar_type();
  const Operand out = output(hidden, "hidden", type, kAny, kAny);
  const GatingGradients arrays{input(gate, "gate", type, out.rows, out.columns),
                               input(up, "up", type, out.rows, out.columns),
                               output(d_gate, "d_gate", type, out.rows, out.columns).data,
                               output(d_up, "d_up", type, out.rows, out.columns).data,
                               out.data,
                               flat_corners};
  gate_backward(dtype_of(gate, "gate"), gating, arrays,
                hidden.numel());
}

inline void norm_backward_out(const Tensor& x_tensor, double eps, bool centered, double offset,
                              const MaybeTensor& weight, const Tensor& grad, const Tensor& out) {
  const ScalarType type = x_tensor.scalar_type();
  const Operand x = input_of(x_tensor, kAny);
  Norm norm{.eps = float(eps), .offset = float(offset), .centered = centered};
  if (weight) norm.weight = Operand(*weight, "weight", type, 1, x.columns, 1);
  norm_backward(dtype_of(x_tensor), x, norm, Operand(grad, "grad", type, x.rows, x.columns, kAny),
                output(out, "out", type, x.rows, x.columns, kAny));
}

inline Logits logits_of(const Tensor& chunk, int64_t first, const Tensor& target, int64_t ignored,
                        double scale, std::optional<double> cap) {
  const Operand values = output(chunk, "chunk", chunk.scalar_type(), kAny, kAny);
  const void* targets = input(target, "target", ScalarType::Long, 1, values.rows, 1);
  return {values, first, static_cast<const int64_t*>(targets), ignored, float(scale), cap};
}

inline void loss_step(const Tensor& chunk, int64_t first, const Tensor& target, int64_t ignored,
                      double scale, std::optional<double> cap, int64_t vocabulary,
                      const Tensor& statistics, const Tensor& losses) {
  const Logits logits = logits_of(chunk, first, target, ignored, scale, cap);
  const int64_t rows = logits.chunk.rows;
  for (const int64_t each : std::span(logits.targets, first ? 0 : rows)) {
    if (each != ignored && (each < 0 || each >= vocabulary)) {
      throw std::out_of_range("Target " + std::to_string(each) + " is out of bounds.");
    }
  }
  add_to_losses(dtype_of(chunk, "chunk"), logits, first + logits.chunk.columns == vocabulary,
                output(statistics, "statistics", ScalarType::Float, rows, 2).at<float>(0, 0),
                output(losses, "losses", ScalarType::Float, 1, rows, 1).at<float>(0, 0));
}

inline void loss_backward_step(const Tensor& chunk, int64_t first, const Tensor& target,
                               int64_t ignored, double scale, std::optional<double> cap,
                               const Tensor& statistics, const Tensor& grad) {
  const Logits logits = logits_of(chunk, first, target, ignored, scale, cap);
  const int64_t rows = logits.chunk.rows;
  differentiate_losses(
      dtype_of(chunk, "chunk"), logits,
      static_cast<const float*>(input(statistics, "statistics", ScalarType::Float, rows, 2)),
      Operand(grad, "grad", ScalarType::Float, 1, rows, 1));
}

}  // namespace fxweld
