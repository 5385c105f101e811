// Sparse attention on the CPU. A task takes one query with all its heads, and holds the scores with
// slots as rows. The gradients of its slots are added to dKV in the queries' order, so the thread
// count changes no result.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "engines/attention/cpu_host.h"
#include "engines/cpu/indices.h"
#include "engines/cpu/matmul.h"
#include "engines/knobs.h"
#include "engines/sparse_attention/engines.h"

namespace treadle::engines::cpu {
namespace {

using graph::Operand;
using graph::SparseAttentionProblem;
using std::int64_t;

template <class T>
int64_t padded(int64_t count) {
  return tile::round_up<int64_t>(count, kPanelColumns<T>);
}

// A thread's memory. Rows over heads or over columns are padded to whole panels.
template <class T>
struct Scratch {
  Scratch(const SparseAttentionProblem& p, T* memory)
      : head_pitch(padded<T>(p.heads())), pitch(padded<T>(p.qk_size())) {
    const auto take = [&](int64_t count) {
      const int64_t first = std::exchange(size, size + padded<T>(count));
      return memory == nullptr ? nullptr : memory + first;
    };
    const int64_t backward = p.gradients ? 1 : 0;
    keys = reinterpret_cast<int*>(take(p.slots() + 1));
    rows = take(p.slots() * pitch);
    weights = take(p.slots() * head_pitch);
    gradients = take(backward * p.slots() * head_pitch);
    terms = take(backward * p.slots() * pitch);
    ones = take(backward * p.slots());
    by_heads = take(p.heads() * pitch);
    other_by_heads = take(p.heads() * pitch);
    transposed = take(pitch * head_pitch);
    staging = take(kLanes<T> * pitch);
  }

  int64_t head_pitch, pitch;
  int64_t size = 0;
  // The valid slots' keys, ended by -1.
  int* keys;
  T *rows, *weights, *gradients, *terms, *ones, *by_heads, *other_by_heads, *transposed, *staging;
};

template <class T>
class Query {
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

 public:
  Query(const SparseAttentionProblem& problem, const Execution& execution, int64_t token, T* memory)
      : p_(problem), execution_(execution), token_(token), s_(problem, memory) {
    gather();
    multiply_by_heads(p_.q, s_.weights, static_cast<T>(p_.scale));
  }

  void attend() {
    for (int64_t head = 0; head < p_.heads(); ++head) {
      const auto [largest, lse] = statistics(head, count_);
      write_statistic(p_.row_max, head, largest);
      write_statistic(p_.lse, head, lse);
      if (p_.indexer_lse) {
        write_statistic(p_.indexer_lse, head, statistics(head, indexer_count_).second);
      }
      exponentiate(head, with_sink(head, lse));
    }
    write_sums(s_.weights, p_.output);
  }

  // Leaves the slots' terms of dKV in the scratch memory, and each head's term of dSink.
  void differentiate(const SparseAttentionProblem::Gradients& gradients, T* sink_terms) {
    multiply_by_heads(gradients.output, s_.gradients, 1);
    read(heads_of(gradients.output), s_.by_heads, s_.pitch);
    read(heads_of(p_.output), s_.other_by_heads, s_.pitch);
    for (int64_t head = 0; head < p_.heads(); ++head) {
      T delta = 0;
      for (int64_t i = head * s_.pitch; i < head * s_.pitch + p_.v_size(); ++i) {
        delta += s_.by_heads[i] * s_.other_by_heads[i];
      }
      const T lse = with_sink(head, read_one<T>(statistic(*p_.lse, head)));
      sink_terms[head] = lse == kInfinity ? 0 : -std::exp(sink(head) - lse) * delta;
      exponentiate(head, lse);
      for (int64_t i = head; i < count_ * s_.head_pitch; i += s_.head_pitch) {
        s_.gradients[i] = s_.weights[i] * (s_.gradients[i] - delta) * static_cast<T>(p_.scale);
      }
    }
    read(heads_of(p_.q), s_.other_by_heads, s_.pitch);
    std::fill_n(s_.ones, count_, T{1});
    multiply<T>(
        {s_.gradients, s_.head_pitch, panels(s_.other_by_heads), s_.terms, s_.pitch, p_.heads()},
        count_, 0, whole_vectors(p_.qk_size()));
    multiply<T>({s_.weights, s_.head_pitch, panels(s_.by_heads), s_.terms, s_.pitch, p_.heads(), 1,
                 s_.ones},
                count_, 0, whole_vectors(p_.v_size()));
    write_sums(s_.gradients, gradients.q);
  }

 private:
  static int64_t whole_vectors(int64_t count) { return tile::round_up<int64_t>(count, kLanes<T>); }

  [[nodiscard]] Panels<T> panels(const T* matrix) const {
    return {matrix, s_.pitch, kPanelColumns<T>};
  }

  [[nodiscard]] Elements elements(const Operand& operand, int64_t first) const {
    return {execution_.addresses[operand.id], operand.type, first, operand.strides.back()};
  }
  [[nodiscard]] Block heads_of(const Operand& operand) const {
    return {elements(operand, token_ * operand.strides[0]), operand.strides[1], p_.heads(),
            operand.dims[2]};
  }
  [[nodiscard]] Elements statistic(const Operand& operand, int64_t head) const {
    return elements(operand, token_ * operand.strides[0] + head * operand.strides[1]);
  }
  void write_statistic(const std::optional<Operand>& operand, int64_t head, T value) const {
    if (operand) write_one(value, statistic(*operand, head));
  }

  void gather() {
    int64_t length = p_.slots();
    if (const auto& lengths = p_.lengths) {
      length = std::min(integer_at(execution_, *lengths, token_ * lengths->strides[0]), length);
    }
    for (int64_t slot = 0; slot < length; ++slot) {
      const int64_t key = integer_at(execution_, p_.indices,
                                     token_ * p_.indices.strides[0] + slot * p_.indices.strides[1]);
      if (key < 0 || key >= p_.keys()) continue;
      read_key(key, s_.rows + count_ * s_.pitch);
      s_.keys[count_++] = static_cast<int>(key);
      if (slot < p_.indexer_topk) indexer_count_ = count_;
    }
    s_.keys[count_] = -1;
  }

  void read_key(int64_t key, T* row) {
    const int64_t columns = p_.kv.dims[1];
    std::fill_n(row, s_.pitch, T{0});
    read(elements(p_.kv, key * p_.kv.strides[0]), columns, row);
    if (const auto& scales = p_.kv_scales) {
      read(elements(*scales, key * scales->strides[0]), scales->dims[1], s_.staging);
      const int64_t run = columns / scales->dims[1];
      for (int64_t i = 0; i < columns; ++i) row[i] *= s_.staging[i / run];
    }
    if (const auto& tail = p_.kv_tail) {
      read(elements(*tail, key * tail->strides[0]), tail->dims[1], s_.staging);
      std::copy_n(s_.staging, tail->dims[1], row + columns);
    }
  }

  // Each slot's row times each head's row of `operand`.
  void multiply_by_heads(const Operand& operand, T* to, T scale) {
    const Panels<T> heads = pack_transposed(heads_of(operand), s_.staging, s_.transposed);
    multiply<T>({s_.rows, s_.pitch, heads, to, s_.head_pitch, operand.dims[2], scale}, count_, 0,
                whole_vectors(p_.heads()));
  }

  // For each head, the sum of the slots' rows times its `factors`.
  void write_sums(const T* factors, const Operand& result) {
    multiply<T>(
        {factors, 1, panels(s_.rows), s_.by_heads, s_.pitch, count_, 1, nullptr, s_.head_pitch},
        p_.heads(), 0, whole_vectors(result.dims[2]));
    for (int64_t head = 0; head < p_.heads(); ++head) {
      write(s_.by_heads + head * s_.pitch, result.dims[2],
            heads_of(result).band(head, 1).first_row);
    }
  }

  // The maximum and the LSE of the first `count` scores.
  [[nodiscard]] std::pair<T, T> statistics(int64_t head, int64_t count) const {
    const T* const scores = s_.weights + head;
    T largest = -kInfinity;
    for (int64_t i = 0; i < count; ++i) largest = std::max(largest, scores[i * s_.head_pitch]);
    if (count == 0) return {largest, kInfinity};
    double sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += std::exp(scores[i * s_.head_pitch] - largest);
    return {largest, static_cast<T>(largest + std::log(sum))};
  }

  [[nodiscard]] T sink(int64_t head) const {
    return p_.sinks ? read_one<T>(elements(*p_.sinks, head * p_.sinks->strides[0])) : -kInfinity;
  }

  [[nodiscard]] T with_sink(int64_t head, T lse) const {
    const T logit = sink(head);
    if (lse == kInfinity || logit == kInfinity) return kInfinity;
    return std::max(lse, logit) + std::log1p(std::exp(-std::abs(lse - logit)));
  }

  void exponentiate(int64_t head, T lse) {
    for (int64_t i = head; i < count_ * s_.head_pitch; i += s_.head_pitch) {
      s_.weights[i] = std::exp(s_.weights[i] - lse);
    }
  }

  const SparseAttentionProblem& p_;
  const Execution& execution_;
  int64_t token_;
  Scratch<T> s_;
  int64_t count_ = 0;
  int64_t indexer_count_ = 0;
};

template <class T>
class CpuSparseAttention final : public Executable {
 public:
  CpuSparseAttention(const SparseAttentionProblem& problem, int threads)
      : p_(problem), threads_(threads), scratch_(problem, nullptr) {
    reserve_threads(threads);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    const int64_t sums = p_.keys() * scratch_.pitch + (threads_ + 1) * scratch_.head_pitch;
    return sizeof(T) * (threads_ * scratch_.size + (p_.gradients ? sums : 0));
  }

  void run(const Execution& execution) const override {
    if (p_.gradients) return differentiate(*p_.gradients, execution);
    parallel_for(p_.tokens(), threads_, [&](int64_t token, int worker) {
      Query<T>(p_, execution, token, memory(execution, worker)).attend();
    });
  }

 private:
  [[nodiscard]] T* memory(const Execution& execution, int64_t worker) const {
    return static_cast<T*>(execution.workspace) + worker * scratch_.size;
  }

  void differentiate(const SparseAttentionProblem::Gradients& gradients,
                     const Execution& execution) const {
    T* const sums = memory(execution, threads_);
    T* const sink_sums = sums + p_.keys() * scratch_.pitch;
    T* const sink_terms = sink_sums + scratch_.head_pitch;
    std::fill(sums, sink_terms, T{0});
    for (int64_t first = 0; first < p_.tokens(); first += threads_) {
      const int64_t count = std::min<int64_t>(threads_, p_.tokens() - first);
      parallel_for(count, threads_, [&](int64_t i, int /*worker*/) {
        Query<T>(p_, execution, first + i, memory(execution, i))
            .differentiate(gradients, sink_terms + i * scratch_.head_pitch);
      });
      parallel_for(threads_, threads_, [&](int64_t share, int /*worker*/) {
        for (int64_t i = 0; i < count; ++i) add_terms({p_, memory(execution, i)}, share, sums);
      });
      for (int64_t i = 0; i < count * p_.heads(); ++i) {
        sink_sums[i % p_.heads()] +=
            sink_terms[i / p_.heads() * scratch_.head_pitch + i % p_.heads()];
      }
    }
    const Operand& kv = gradients.kv;
    parallel_for(p_.keys(), threads_, [&](int64_t key, int /*worker*/) {
      write(sums + key * scratch_.pitch, p_.qk_size(),
            {execution.addresses[kv.id], kv.type, key * kv.strides[0], kv.strides[1]});
    });
    if (const auto& sinks = gradients.sinks) {
      write(sink_sums, p_.heads(),
            {execution.addresses[sinks->id], sinks->type, 0, sinks->strides[0]});
    }
  }

  // Each thread adds to its own share of the keys.
  void add_terms(const Scratch<T>& query, int64_t share, T* sums) const {
    for (int64_t slot = 0; query.keys[slot] >= 0; ++slot) {
      if (query.keys[slot] % threads_ != share) continue;
      T* const to = sums + query.keys[slot] * query.pitch;
      const T* const from = query.terms + slot * query.pitch;
      for (int64_t i = 0; i < p_.qk_size(); i += kLanes<T>)
        store(to + i, load(to + i) + load(from + i));
    }
  }

  SparseAttentionProblem p_;
  int threads_;
  // Only its sizes.
  Scratch<T> scratch_;
};

std::unique_ptr<Executable> build(const SparseAttentionProblem& problem, Device /*device*/,
                                  const Knobs& knobs) {
  Knobs unused = knobs;
  int threads = default_thread_count();
  take_knob(unused, "threads", threads, 1, kMostThreads);
  refuse_unknown_knobs(unused, "cpu");
  threads = static_cast<int>(std::clamp<int64_t>(problem.tokens(), 1, threads));
  if (problem.q.type == DataType::kFloat64) {
    return std::make_unique<CpuSparseAttention<double>>(problem, threads);
  }
  return std::make_unique<CpuSparseAttention<float>>(problem, threads);
}

}  // namespace
}  // namespace treadle::engines::cpu

namespace treadle::engines {

const SparseAttentionEngine kCpuSparseAttention = {
    "cpu", cpu::decline<graph::SparseAttentionProblem>, cpu::build};

}  // namespace treadle::engines
