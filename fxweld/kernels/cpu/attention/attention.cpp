// Attention with an online softmax. The query heads of one KV head, times the tokens, are the rows
// of one matrix, so K and V are read once a group.
//
//                         keys, in blocks; those that the mask hides from the tile are skipped
//     a tile   token 0, head 0   [ ........ ######## ######## ........ ]
//              token 0, head 1   [ ........ ######## ######## ........ ]
//              token 1, head 0   [ ........ ######## ######## ........ ]
//                                           split 1  split 0
//
// Threads take tiles from a counter. Where there are too few, each tile's visible keys are split,
// and the splits' running results are written to scratch and merged in order (split-KV).
//
// Blocks start at multiples of their size and go to the splits in turn, and neither number depends
// on the tokens or the keys. A hidden key adds an exact zero. So a token's result has the same bits
// whichever later tokens come with it, which speculation needs.
#include <atomic>
#include <numeric>

#include "attention/masks.h"
#include "attention/panels.h"
#include "attention/rotary.h"

namespace fxweld::attention {
namespace {

// Less work than this, in multiply-adds, does not repay waking a thread.
constexpr int64_t kGrain = 32768;
// The edges of the visible keys are found to this precision.
constexpr int64_t kKeyUnit = 64;

// A query row's running result.
struct Running {
  float* values;
  int64_t padded_dim;

  float* sums() const { return values + padded_dim; }  // a vector, whose lanes add up to the weight
  float& row_max() const { return values[padded_dim + kLanes]; }
};

// Writes one row of the result from its `count` consecutive running results.
template <typename T>
void finish(const Attention& a, float* parts, int64_t count, int64_t batch, int64_t head,
            int64_t token) {
  const int64_t value_dim = a.value.size[3];
  const auto part = [&](int64_t i) {
    return Running{parts + i * row_size(value_dim), padded_size(value_dim)};
  };
  float sink = -kInfinity;
  if (a.sinks.type != Scores::Absent) {
    const int64_t offset = a.sinks.offset(batch, head, token);
    sink = with_rows<T>(a.sinks, 0, [&](auto row) { return row(offset).at(0, 1)[0]; });
  }
  float row_max = std::max(std::numeric_limits<float>::lowest(), sink);
  for (int64_t i = 0; i < count; ++i) row_max = std::max(row_max, part(i).row_max());
  Floats sums = {};
  for (int64_t i = 0; i < count; ++i) {
    float& share = part(i).row_max();
    share = share == row_max ? 1.f : exp_nonpositive(splat(share - row_max))[0];
    sums += share * load_as<Floats>(part(i).sums());
  }
  float weight = fold(sums, std::plus(), kEachLane)[0];
  if (sink != -kInfinity) weight += exp_nonpositive(splat(sink - row_max))[0];
  const bool is_zero = weight == 0 && !(a.empty_is_nan && a.key.size[2] > 0);
  const float inverse = is_zero ? 0.f : 1 / weight;
  if (a.logsumexp) {
    const int64_t row = (batch * a.query.size[2] + token) * a.query.size[1] + head;
    a.logsumexp[row] = is_zero ? 0.f : row_max + std::log(weight);
  }

  T* out = a.out.at<T>(batch, head, token);
  for (int64_t d = 0; d < value_dim; d += kLanes) {
    Floats total = {};
    for (int64_t i = 0; i < count; ++i) total += part(i).row_max() * load_as<Floats>(part(i).values + d);
    total *= inverse;
    narrow(Vec::loadu(&total), out + d, std::min<int64_t>(kLanes, value_dim - d));
  }
}

template <typename T>
class Tile {
 public:
  Tile(const Attention& a, float* workspace, int64_t batch, int64_t kv_head, int64_t first_row,
       int64_t rows)
      : a(a),
        batch(batch),
        kv_head(kv_head),
        rows(rows),
        head_dim(padded_size(a.key.size[3])),
        value_dim(a.value.size[3]),
        queries(workspace),
        results(queries + rows * head_dim),
        keys(results + rows * row_size(value_dim)),
        values(keys + kKeyBlock * head_dim) {
    const int64_t group = a.query.size[1] / a.key.size[1];
    int64_t token = first_row / group, member = first_row % group;
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t head = kv_head * group + member;
      const int64_t limit = a.causal ? std::min(token + 1, a.key.size[2]) : a.key.size[2];
      row[r] = {head, token, limit, a.mask.offset(batch, head, token)};
      if (++member == group) member = 0, ++token;
    }
  }

  // With several splits, running results go to `partials`, [batch][heads][tokens][splits].
  void run(int64_t block, int64_t split, int64_t splits, float* partials) {
    std::fill_n(results, rows * row_size(value_dim), 0.f);
    for (int64_t r = 0; r < rows; ++r) {
      running(r).row_max() = -kInfinity;
      stage_query(a.query.at<T>(batch, row[r].head, row[r].token), a.query, queries + r * head_dim);
    }
    int64_t begin = 0, end = row[rows - 1].limit;
    const bool skips = a.mask.type != Scores::Absent && hidden_keys_weigh_nothing();
    if (skips) trim(begin, end);
    const int64_t stride = splits * block;
    for (begin = begin / stride * stride + split * block; begin < end; begin += stride) {
      const int64_t stop = std::min(begin + block, end), next = begin + stride;
      if (skips && !sees(0, rows, begin, stop)) continue;
      add_block(begin, stop, prefetcher(next, std::min(next + block, end)), skips);
    }

    for (int64_t r = 0; r < rows; ++r) {
      if (splits == 1) {
        finish<T>(a, running(r).values, 1, batch, row[r].head, row[r].token);
        continue;
      }
      const int64_t index = (batch * a.query.size[1] + row[r].head) * a.query.size[2] + row[r].token;
      const int64_t size = row_size(value_dim);
      std::copy_n(running(r).values, size, partials + (index * splits + split) * size);
    }
  }

 private:
  static constexpr bool kApproximate = !std::is_same_v<T, float>;

  struct Row {
    int64_t head, token, limit, mask_offset;  // keys from `limit` on lie right of the diagonal
  };

  const Attention& a;
  const int64_t batch, kv_head, rows, head_dim, value_dim;
  float *const queries, *const results, *const keys, *const values;
  Row row[kTileRows];

  Running running(int64_t r) const {
    return {results + r * row_size(value_dim), padded_size(value_dim)};
  }

  bool repeats_the_next(int64_t r, int64_t last) const {
    return r + 1 < last && row[r].mask_offset == row[r + 1].mask_offset &&
           row[r].limit == row[r + 1].limit;
  }

  // Masked keys do count in a row that is masked throughout with a finite value: its result is V's mean.
  bool hidden_keys_weigh_nothing() const {
    if (a.mask.type == Scores::Boolean && a.fill == -kInfinity) return true;
    return with_rows<T>(a.mask, a.fill, [&](auto mask) {
      for (int64_t r = 0; r < rows; ++r) {
        if (repeats_the_next(r, rows)) continue;
        if (!mask(row[r].mask_offset).exceeds(kHidden<T> / 2, 0, row[r].limit)) return false;
      }
      return true;
    });
  }

  // Says whether any of the rows [first, last) sees any of the keys [begin, end).
  bool sees(int64_t first, int64_t last, int64_t begin, int64_t end) const {
    return with_rows<T>(a.mask, a.fill, [&](auto mask) {
      for (int64_t r = first; r < last; ++r) {
        if (repeats_the_next(r, last)) continue;
        const int64_t stop = std::min(end, row[r].limit);
        if (mask(row[r].mask_offset).exceeds(kHidden<T>, begin, stop)) return true;
      }
      return false;
    });
  }

  void trim(int64_t& begin, int64_t& end) const {
    for (int64_t unit : {16 * kKeyUnit, 4 * kKeyUnit, kKeyUnit}) {
      while (begin < end && !sees(0, rows, begin, std::min(begin + unit, end))) begin += unit;
      begin = std::min(begin, end);
      while (begin < end) {
        const int64_t last = std::max(begin, (end - 1) / unit * unit);
        if (sees(0, rows, last, end)) break;
        end = last;
      }
    }
  }

  Prefetcher prefetcher(int64_t begin, int64_t end) const {
    const auto bytes = [&](const Array& array) -> int64_t {
      return array.stride[2] <= a.key.size[3] || array.stride[2] == array.size[3]
                 ? (end - begin) * array.stride[2] * sizeof(T) : 0;
    };
    const int64_t ticks = std::max(bytes(a.key), bytes(a.value)) / kCacheLine;
    if (ticks <= 0) return {};
    return {reinterpret_cast<const char*>(a.key.at<T>(batch, kv_head, begin)),
            reinterpret_cast<const char*>(a.value.at<T>(batch, kv_head, begin)),
            bytes(a.key) / ticks, bytes(a.value) / ticks, ticks};
  }

  void add_block(int64_t begin, int64_t end, Prefetcher ahead, bool skips) {
    stage_keys(a.key.at<T>(batch, kv_head, begin), end - begin, a.key, keys, ahead);
    stage_values(a.value.at<T>(batch, kv_head, begin), end - begin, a.value, values, ahead);
    // The strips are of equal height, since a short last one would run far below the others' rate.
    const int64_t strips = ceil_div(rows, kRows), height = ceil_div(rows, strips);
    for (int64_t first = 0; first < rows; first += height) {
      const int64_t last = std::min(first + height, rows);
      int64_t stop = std::min(end, row[last - 1].limit);
      while (skips && strips > 2 && stop > begin) {
        const int64_t unit = begin + (stop - begin - 1) / kKeyUnit * kKeyUnit;
        if (sees(first, last, unit, stop)) break;
        stop = unit;
      }
      if (stop > begin) add_strip(first, last - first, begin, stop - begin, ahead);
    }
  }

  void add_strip(int64_t first, int64_t height, int64_t begin, int64_t count, Prefetcher& ahead) {
    alignas(kCacheLine) float scores[kRows][kKeyBlock];
    const int64_t steps = ceil_div(a.key.size[3], kPacked<T>);
    for (int64_t k = 0; k < count; k += kPanel) {
      const Product product{queries + first * head_dim, head_dim, keys + k * head_dim / kPacked<T>, steps,
                            scores[0] + k, kKeyBlock, nullptr};
      multiply<Staged<T>>(height, ceil_div(std::min<int64_t>(kPanel, count - k), kLanes), product, ahead);
    }

    float row_max[kRows], kept[kRows];
    const auto adjust_all = [&](auto masked) {
      for (int64_t r = 0; r < height; ++r) {
        const Row& own = row[first + r];
        const int64_t seen = std::clamp<int64_t>(own.limit - begin, 0, count);
        row_max[r] = adjust(scores[r], seen, count, [&](Floats s, int64_t k, int64_t lanes) {
          return masked(own, s, begin + k, lanes);
        });
      }
    };
    if (a.mask.type == Scores::Absent) {
      adjust_all([](const Row&, Floats s, int64_t, int64_t) { return s; });
    } else {
      with_rows<T>(a.mask, a.fill, [&](auto mask) {
        adjust_all([&, fill = a.fill](const Row& own, Floats s, int64_t key, int64_t lanes) {
          const Floats entries = mask(own.mask_offset).at(key, lanes);
          return entries <= fill ? entries : s + entries;
        });
      });
    }
    for (int64_t r = 0; r < height; ++r) kept[r] = weigh(scores[r], count, row_max[r], running(first + r));

    for (int64_t d = 0; d < value_dim; d += kPanel) {
      const Product product{scores[0], kKeyBlock, values + d * kKeyBlock / kPacked<T>,
                            ceil_div(count, kPacked<T>), running(first).values + d,
                            row_size(value_dim), kept};
      const int64_t vectors = ceil_div(std::min<int64_t>(kPanel, value_dim - d), kLanes);
      multiply<Staged<T>>(height, vectors, product, ahead);
    }
  }

  // Scales, caps and masks the first `seen` scores, hides the rest, and returns their maximum.
  template <typename Masked>
  C10_ALWAYS_INLINE float adjust(float* scores, int64_t seen, int64_t count, Masked masked) const {
    float factor = a.scale;
    if (a.cap) {
      for (int64_t k = 0; k < seen; k += kLanes) {
        store(hyperbolic_tangent<kApproximate>(load_as<Floats>(scores + k) * factor), scores + k);
      }
      factor = *a.cap;
    }
    Floats row_max = splat(-kInfinity);
    int64_t k = 0;
    const auto keep = [&](Floats s) {
      store(s, scores + k);
      row_max = larger(row_max, s);
      k += kLanes;
    };
    while (k + kLanes <= seen) keep(masked(load_as<Floats>(scores + k) * factor, k, kLanes));
    if (k < seen) {
      const Floats s = masked(load_as<Floats>(scores + k) * factor, k, seen - k);
      keep(numbered(kEachLane) < int32_t(seen - k) ? s : splat(-kInfinity));
    }
    while (k < ceil_div(count, 2 * kLanes) * 2 * kLanes) keep(splat(-kInfinity));
    return fold(row_max, larger, kEachLane)[0];
  }

  // Turns scores into staged weights in place. Returns the share of the running result to keep.
  C10_ALWAYS_INLINE float weigh(float* scores, int64_t count, float row_max, Running result) const {
    const float before = result.row_max();
    // The maximum is kept finite, because -inf - -inf is NaN.
    row_max = result.row_max() = std::max({before, row_max, std::numeric_limits<float>::lowest()});
    const Floats kept = exp_nonpositive(splat(before - row_max));
    Floats sums = load_as<Floats>(result.sums()) * kept;
    for (int64_t k = 0; k < count; k += 2 * kLanes) {
      const Floats low = exp_nonpositive<kApproximate>(load_as<Floats>(scores + k) - row_max);
      const Floats high = exp_nonpositive<kApproximate>(load_as<Floats>(scores + k + kLanes) - row_max);
      sums += low + high;
      if constexpr (kPacked<T> == 2) {
        store(Dot<T>::rounded(low, high), scores + k / 2);
      } else {
        store(low, scores + k);
        store(high, scores + k + kLanes);
      }
    }
    store(sums, result.sums());
    return kept[0];
  }
};

template <typename T>
void run(const Attention& a, std::span<float> workspaces, std::span<float> partials) {
  const int64_t batch = a.query.size[0], heads = a.query.size[1], tokens = a.query.size[2];
  const int64_t kv_heads = a.key.size[1], keys = a.key.size[2];
  const int64_t head_dim = a.key.size[3], value_dim = a.value.size[3];
  const int64_t all_rows = batch * heads * tokens, rows = heads / kv_heads * tokens;
  if (all_rows == 0 || value_dim == 0) return;

  const int64_t space = workspace_size(head_dim, value_dim);
  const int64_t worth = ceil_div(all_rows * (keys + 1) * (head_dim + value_dim), kGrain);
  const int64_t workers = std::min({thread_count(), int64_t(workspaces.size()) / space, worth});
  const int64_t height = ceil_div(rows, ceil_div(rows, kTileRows));
  const int64_t tiles_per_head = ceil_div(rows, height), tiles = batch * kv_heads * tiles_per_head;
  const int64_t groups = batch * kv_heads, threads = thread_count();
  const int64_t even = groups < 8 * threads ? threads / std::gcd(groups, threads) : 1;
  const int64_t most = std::clamp<int64_t>(partials.size() / (all_rows * row_size(value_dim)), 1, even);
  // Shorter blocks share out more evenly. Splits that would get no block are left out.
  const int64_t block = most > 1 ? kKeyUnit : kKeyBlock;
  const int64_t splits = std::clamp<int64_t>(ceil_div(keys, block), 1, most);

  std::atomic<int64_t> taken = 0;
  parallel_for(workers, 1, [&](int64_t worker, int64_t) {
    for (int64_t job; (job = taken.fetch_add(1, std::memory_order_relaxed)) < tiles * splits;) {
      const int64_t tile = job / splits, head = tile / tiles_per_head;
      // The last tokens go first, because under a causal mask they take longest.
      const int64_t first = (tiles_per_head - 1 - tile % tiles_per_head) * height;
      Tile<T>(a, workspaces.data() + worker * space, head / kv_heads, head % kv_heads, first,
              std::min(height, rows - first))
          .run(block, job % splits, splits, partials.data());
    }
  });
  if (splits == 1) return;
  parallel_for(all_rows, ceil_div(kGrain, splits * value_dim), [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      float* parts = partials.data() + r * splits * row_size(value_dim);
      finish<T>(a, parts, splits, r / tokens / heads, r / tokens % heads, r % tokens);
    }
  });
}

}  // namespace
}  // namespace fxweld::attention

void fxweld::attend(const Attention& a, std::span<float> workspaces, std::span<float> partials) {
  with_type(a.dtype, [&]<typename T>(T) { attention::run<T>(a, workspaces, partials); });
}

void fxweld::rotate(Dtype dtype, const Rotation& r, const Array& x, const Norm* norm, const Array& out) {
  with_type(dtype, [&]<typename T>(T) { rotary::rotate<T>(r, x, norm, out); });
}

void fxweld::store_rows(Dtype dtype, const Array& x, const int64_t* slots, const Array& cache) {
  with_type(dtype, [&]<typename T>(T) { rotary::store<T>(x, slots, cache); });
}
