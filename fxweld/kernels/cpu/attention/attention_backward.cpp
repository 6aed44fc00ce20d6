// The gradients of SDPA, one head at a time, and within it a block of keys and of queries at a time.
//
//   p = exp(q k' * scale + mask - logsumexp)      dv' += do' p       All five products broadcast
//   ds = p * (do v' - rowsum(do * o))             dk' += q' ds       from their left operand.
//                                                 dq  += ds k
//
// A lane of p and of ds is a key. dk and dv are summed transposed, so neither is ever transposed.
// Operands are staged as words: an fp32, or a pair of bf16 where the processor multiplies pairs.
#include <atomic>

#include "attention/backward.h"
#include "attention/masks.h"

namespace fxweld {
namespace {

using attention::kHidden;

constexpr int kHeight = kRegisters / 4, kWidth = 2 * kLanes;
using Tile = Floats[kHeight][2];

// `a` has a word for each row and step, and `b` two vectors for each step.
struct Factors {
  const float* a;
  int64_t a_row, a_step;
  const float* b;
  int64_t b_step, steps;
};

template <typename T>
C10_ALWAYS_INLINE void add_product(Factors f, Tile& sums) {
  for (int64_t step = 0; step < f.steps; ++step, f.a += f.a_step, f.b += f.b_step) {
    const Floats left = in_register(load_as<Floats>(f.b)), right = in_register(load_as<Floats>(f.b + kLanes));
    FXWELD_UNROLL
    for (int r = 0; r < kHeight; ++r) {
      const Floats x = in_register(broadcast(f.a + r * f.a_row));
      sums[r][0] = Dot<Staged<T>>::add(sums[r][0], left, x);
      sums[r][1] = Dot<Staged<T>>::add(sums[r][1], right, x);
    }
  }
}

// Writes the product to `out`, a row-major [rows, columns], or adds it.
template <typename T, bool kAdds>
C10_NOINLINE void multiply(const Factors f, float* out, int64_t rows, int64_t columns) {
  for (int64_t column = 0; column < columns; column += kWidth) {
    for (int64_t row = 0; row < rows; row += kHeight) {
      Tile sums = {};
      add_product<T>({f.a + row * f.a_row, f.a_row, f.a_step, f.b + column, f.b_step, f.steps}, sums);
      FXWELD_UNROLL
      for (int i = 0; i < 2 * kHeight; ++i) {
        float* to = out + (row + i / 2) * columns + column + i % 2 * kLanes;
        store(kAdds ? load_as<Floats>(to) + sums[i / 2][i % 2] : sums[i / 2][i % 2], to);
      }
    }
  }
}

// Rounds both to bf16, as the two halves of each word.
C10_ALWAYS_INLINE Floats paired(Floats low, Floats high) {
  return (Floats)(((Words)low + 0x8000u) >> 16 | ((Words)high + 0x8000u) & 0xffff0000u);
}

template <typename T>
class Head {
 public:
  Head(const AttentionBackward& a, int64_t task, float* free)
      : a(a), batch(task / a.query.size[1]), head(task % a.query.size[1]),
        kv_head(head / (a.query.size[1] / a.key.size[1])), tokens(a.query.size[2]), keys(a.key.size[2]),
        head_dim(a.query.size[3]), width(padded_size(head_dim)), height(ceil_div(tokens, kBlock) * kBlock) {
    const auto take = [&](int64_t count) { return std::exchange(free, free + count); };
    for (float** each : {&q_rows, &q_columns, &do_rows, &do_columns}) *each = take(height * width / kPair);
    for (float** each : {&k_rows, &v_rows, &k_columns}) *each = take(kBlock * width / kPair);
    for (float** each : {&p, &ds, &ds_rows}) *each = take(kBlock * kBlock);
    dq = take(height * width), dk = take(width * kBlock), dv = take(width * kBlock);
    logsumexp = take(height), delta = take(height);
  }

  void run() {
    stage_queries();
    std::fill_n(dq, height * width, 0.f);
    for (int64_t key = 0; key < keys; key += kBlock) {
      stage_keys(key);
      std::fill_n(dk, width * kBlock, 0.f), std::fill_n(dv, width * kBlock, 0.f);
      for (int64_t query = a.causal ? key : 0; query < tokens; query += kBlock) {
        if (is_visible(query, key)) add_block(query, key);
      }
      write_transposed(dk, a.d_key, key, a.scale), write_transposed(dv, a.d_value, key, 1.f);
    }
    for (int64_t query = 0; query < tokens; ++query) {
      for (int64_t d = 0; d < head_dim; d += kLanes) {
        const Vec sums = Vec::loadu(dq + query * width + d) * Vec(a.scale);
        narrow(sums, a.d_query.at<T>(batch, head, query) + d, lanes_at(d));
      }
    }
  }

 private:
  static constexpr int kPair = kPacked<T>;
  static constexpr int64_t kBlock = kBackwardBlock;

  const AttentionBackward& a;
  const int64_t batch, head, kv_head, tokens, keys, head_dim, width, height;
  // In `_rows`, a word's pair lies along a row. In `_columns`, it is two rows' elements.
  float *q_rows, *q_columns, *do_rows, *do_columns;  // [height][width]
  float *k_rows, *v_rows;                            // transposed: [width][kBlock]
  float* k_columns;                                  // [kBlock][width], pairing keys kLanes apart
  float *p, *ds, *ds_rows;                           // [kBlock][kBlock]
  float *dq, *dk, *dv, *logsumexp, *delta;

  int64_t lanes_at(int64_t d) const { return std::clamp<int64_t>(head_dim - d, 0, kLanes); }

  // These two give zeros outside the tensor.
  C10_ALWAYS_INLINE Floats values(const Array& x, int64_t own_head, int64_t row, int64_t d) const {
    return row < x.size[2] && d < head_dim ? unwrap(widen(x.at<T>(batch, own_head, row) + d, lanes_at(d))) : Floats{};
  }
  C10_ALWAYS_INLINE Floats words(const Array& x, int64_t own_head, int64_t row, int64_t d) const {
    if (kPair == 1 || row >= x.size[2]) return values(x, own_head, row, d);
    const T* from = x.at<T>(batch, own_head, row) + d;
    if (d + kWidth <= head_dim) return load_as<Floats>(from);
    T padded[kWidth] = {};
    std::copy_n(from, head_dim - d, padded);
    return load_as<Floats>(padded);
  }

  C10_NOINLINE void stage(const Array& x, float* rows, float* columns) {
    for (int64_t row = 0; row < height; ++row) {
      if (row + 8 < tokens) {
        for (int64_t d = 0; d < head_dim; d += kCacheLine / sizeof(T)) prefetch(x.at<T>(batch, head, row + 8) + d, 0);
      }
      for (int64_t d = 0; d < width; d += kLanes * kPair) store(words(x, head, row, d), rows + (row * width + d) / kPair);
      for (int64_t d = 0; kPair == 2 && row % 2 && d < width; d += kLanes) {
        store(paired(values(x, head, row - 1, d), values(x, head, row, d)), columns + row / 2 * width + d);
      }
    }
  }

  void stage_queries() {
    if constexpr (kPair == 1) q_columns = q_rows, do_columns = do_rows, ds_rows = ds;
    stage(a.query, q_rows, q_columns), stage(a.grad, do_rows, do_columns);
    for (int64_t row = 0; row < height; ++row) {
      Floats sum = {};
      for (int64_t d = 0; d < head_dim; d += kLanes) sum += values(a.grad, head, row, d) * values(a.result, head, row, d);
      delta[row] = fold(sum, std::plus(), kEachLane)[0];
      logsumexp[row] = row < tokens ? *a.logsumexp.at<float>(batch, head, row) : 0.f;
    }
  }

  C10_NOINLINE void stage_transposed(const Array& x, int64_t first, float* to) {
    for (int64_t key = 0; key < kBlock; key += kLanes) {
      for (int64_t word = 0; word < width / kPair; word += kLanes) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = words(x, kv_head, first + key + i, word * kPair);
        transpose(square, kEachLane);
        for (int i = 0; i < kLanes; ++i) store(square[i], to + (word + i) * kBlock + key);
      }
    }
  }

  void stage_keys(int64_t first) {
    stage_transposed(a.key, first, k_rows), stage_transposed(a.value, first, v_rows);
    for (int64_t step = 0; step < kBlock / kPair; ++step) {
      const int64_t key = first + step / kLanes * kLanes * kPair + step % kLanes;
      for (int64_t d = 0; d < width; d += kLanes) {
        const Floats own = values(a.key, kv_head, key, d);
        store(kPair == 2 ? paired(own, values(a.key, kv_head, key + kLanes, d)) : own, k_columns + step * width + d);
      }
    }
  }

  C10_NOINLINE void write_transposed(const float* sums, const Array& out, int64_t first, float factor) {
    for (int64_t key = 0; key < kBlock; key += kLanes) {
      for (int64_t d = 0; d < head_dim; d += kLanes) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = load_as<Floats>(sums + (d + i) * kBlock + key) * factor;
        transpose(square, kEachLane);
        for (int i = 0; i < kLanes && first + key + i < keys; ++i) {
          narrow(Vec::loadu(square + i), out.at<float>(batch, head, first + key + i) + d, lanes_at(d));
        }
      }
    }
  }

  bool is_visible(int64_t first, int64_t key) const {
    return !a.mask.data || attention::with_rows<T>(a.mask, -kInfinity, [&](auto row_at) {
      for (int64_t query = first; query < std::min(first + kBlock, tokens); ++query) {
        const float hidden = logsumexp[query] > kHidden<T> / 2 ? kHidden<T> : -kInfinity;
        if (row_at(a.mask.offset(batch, head, query)).exceeds(hidden, key, std::min(key + kBlock, keys))) return true;
      }
      return false;
    });
  }

  // Turns p from scores into weights, and ds from the weights' gradients into the scores'.
  C10_NOINLINE void weigh(int64_t first, int64_t first_key, auto mask_at) {
    const float scale = a.scale;
    for (int64_t row = 0; row < kBlock; row += kPair) {
      for (int64_t column = 0; column < kBlock; column += kWidth) {
        Floats weights[kPair][2], slopes[kPair][2];
        FXWELD_UNROLL
        for (int i = 0; i < 2 * kPair; ++i) {
          const int64_t query = first + row + i / 2, own = column + i % 2 * kLanes, key = first_key + own;
          const int64_t end = query >= tokens ? 0 : a.causal ? std::min(query + 1, keys) : keys;
          const int32_t count = std::clamp<int64_t>(end - key, 0, kLanes);
          const int64_t place = (row + i / 2) * kBlock + own;
          Floats x = load_as<Floats>(p + place) * scale;
          if (count) x += mask_at(query, key, count);
          x -= logsumexp[query];
          Floats weight = exp_nonpositive<sizeof(T) == 2>(x > 0 ? Floats{} : x);
          Floats slope = weight * (load_as<Floats>(ds + place) - delta[query]);
          if (count < kLanes) {
            const auto inside = numbered(kEachLane) < count;
            weight = inside ? weight : Floats{}, slope = inside ? slope : Floats{};
          }
          weights[i / 2][i % 2] = weight, slopes[i / 2][i % 2] = slope;
        }
        // The pairs overwrite only what has been read.
        FXWELD_UNROLL
        for (int i = 0; i < 2; ++i) {
          const int64_t place = row / kPair * kBlock + column + i * kLanes;
          store(kPair == 2 ? paired(weights[0][i], weights[kPair - 1][i]) : weights[0][i], p + place);
          store(kPair == 2 ? paired(slopes[0][i], slopes[kPair - 1][i]) : slopes[0][i], ds + place);
          if constexpr (kPair == 2) store(paired(slopes[i][0], slopes[i][1]), ds_rows + ((row + i) * kBlock + column) / 2);
        }
      }
    }
  }

  void add_block(int64_t query, int64_t key) {
    const int64_t depth = width / kPair, steps = kBlock / kPair, first = query * depth;
    multiply<T, false>({q_rows + first, depth, 1, k_rows, kBlock, depth}, p, kBlock, kBlock);
    multiply<T, false>({do_rows + first, depth, 1, v_rows, kBlock, depth}, ds, kBlock, kBlock);
    if (a.mask.data) {
      attention::with_rows<T>(a.mask, -kInfinity, [&](auto row_at) {
        weigh(query, key, [&](int64_t row, int64_t column, int64_t count) {
          return row_at(a.mask.offset(batch, head, row)).at(column, count);
        });
      });
    } else {
      weigh(query, key, [](auto...) { return -Floats{}; });
    }
    multiply<T, true>({do_columns + first, 1, width, p, kBlock, steps}, dv, width, kBlock);
    multiply<T, true>({q_columns + first, 1, width, ds, kBlock, steps}, dk, width, kBlock);
    multiply<T, true>({ds_rows, steps, 1, k_columns, width, steps}, dq + query * width, kBlock, width);
  }
};

}  // namespace

void attend_backward(const AttentionBackward& a, std::span<float> workspaces) {
  const int64_t size = backward_workspace_size(a.query.size[2], a.query.size[3]);
  const int64_t tasks = a.query.size[0] * a.query.size[1];
  std::atomic<int64_t> next = 0;
  with_type(a.dtype, [&]<typename T>(T) {
    parallel_for(std::min(tasks, std::ssize(workspaces) / size), 1, [&](int64_t worker, int64_t) {
      for (int64_t task; (task = next++) < tasks;) Head<T>(a, task, &workspaces[worker * size]).run();
    });
  });
}

}  // namespace fxweld
