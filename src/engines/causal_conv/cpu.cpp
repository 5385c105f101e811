// Causal convolutions on the CPU, in float64. A task is one channel of every sequence, so each
// gradient of a filter is summed by one thread, in one order.
#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <utility>

#include "engines/causal_conv/cpu_fft.h"
#include "engines/causal_conv/engines.h"
#include "engines/cpu/convert.h"
#include "engines/cpu/indices.h"
#include "engines/cpu/thread_pool.h"
#include "engines/knobs.h"

namespace treadle::engines {
namespace {

using enum graph::CausalConv::Role;
using Form = graph::CausalConv::Form;
using Role = graph::CausalConv::Role;
using Problem = graph::CausalConvProblem;
using std::int64_t;

/// Rows are read in whole vectors.
constexpr int64_t kSlack = 16;

/// `y[t] += sum of w[j] * x[t - (width - 1) + j]`. The history lies before `x`.
void convolve(const double* x, const double* w, int64_t width, int64_t count, double* y) {
  for (int64_t j = 0; j < width; ++j) {
    for (int64_t t = 0; t < count; ++t) y[t] += w[j] * x[t - (width - 1) + j];
  }
}

/// Adds to the gradients of what `convolve` reads, the history included.
void differentiate(const double* x, const double* w, int64_t width, int64_t count, const double* dy,
                   double* dx, double* dw) {
  for (int64_t j = 0; j < width; ++j) {
    double sum = 0;
    for (int64_t t = 0; t < count; ++t) {
      dx[t - (width - 1) + j] += w[j] * dy[t];
      sum += x[t - (width - 1) + j] * dy[t];
    }
    dw[j] += sum;
  }
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

/// The scratch of one thread is `rows` rows, each with room for a history before it.
struct Scratch {
  int64_t history, length, rows;

  explicit Scratch(const Problem& p)
      : history(std::max(p.state_length, p.mixer_width)),
        length(std::max({p.tokens, p.width, p.mixer_width}) + kSlack),
        rows(p.form == Form::kBackToBack ? 22 : 8) {
    if (p.form != Form::kFft) return;
    history = 0;
    length = std::max(length, 2 * CpuFft::size_for(p.tokens, p.width) + kSlack);
  }

  [[nodiscard]] int64_t doubles() const { return rows * (history + length); }
};

class Channel {
 public:
  Channel(const Problem& problem, const Execution& execution, int64_t channel, double* memory)
      : p_(problem), execution_(execution), channel_(channel), scratch_(problem), free_(memory) {}

  void run_direct() {
    const Filter filter = read_filter(kWeight, channel_);
    const double bias = read_bias();
    double* const x = take_row();
    double* const y = take_row();
    double* const dy = take_row();
    double* const dx = take_row();
    const int64_t kept = p_.state_length;
    double bias_gradient = 0;
    for_each_sequence([&](int64_t number, int64_t batch, int64_t start, int64_t count) {
      read({kState, number, channel_}, kept, x - kept);
      read({kX, batch, channel_, start}, count, x);
      std::fill_n(y, count, bias);
      convolve(x, filter.taps, p_.width, count, y);
      if (!p_.is_backward()) {
        for (int64_t t = 0; t < count && p_.silu; ++t) y[t] *= sigmoid(y[t]);
        write(y, count, {kOutput, batch, channel_, start});
        return write(x + count - kept, kept, {kFinalState, number, channel_});
      }
      read({kOutputGradient, batch, channel_, start}, count, dy);
      for (int64_t t = 0; t < count; ++t) {
        if (p_.silu) {
          const double gate = sigmoid(y[t]);
          dy[t] *= gate * (1 + y[t] * (1 - gate));
        }
        bias_gradient += dy[t];
      }
      std::fill_n(dx - kept, count, 0);
      read({kFinalStateGradient, number, channel_}, kept, dx + count - kept);
      differentiate(x, filter.taps, p_.width, count, dy, dx, filter.gradient);
      write(dx, count, {kXGradient, batch, channel_, start});
      write(dx - kept, kept, {kStateGradient, number, channel_});
    });
    write(filter.gradient, p_.width, {kWeightGradient, 0, channel_});
    write_bias_gradient(bias_gradient);
  }

  void run_update() {
    const Filter filter = read_filter(kWeight, channel_);
    const double bias = read_bias();
    double* const x = take_row();
    double* const y = take_row();
    const int64_t kept = p_.state_length;
    for (int64_t row = 0; row < p_.batch; ++row) {
      const int64_t slot = p_.has(kSlots) ? integer(kSlots, row) : row;
      y[0] = 0;
      if (slot >= 0 && slot < p_[kState].dims[0]) {
        read({kState, slot, channel_}, kept, x - kept);
        read({kX, row, channel_}, 1, x);
        y[0] = bias;
        convolve(x, filter.taps, p_.width, 1, y);
        if (p_.silu) y[0] *= sigmoid(y[0]);
        write(x + 1 - kept, kept, {kState, slot, channel_});
      }
      write(y, 1, {kOutput, row, channel_});
    }
  }

  void run_back_to_back() {
    struct Projection {
      Filter filter;
      double *x, *value;
    };
    std::array<Projection, 3> parts = {};
    for (int i = 0; i < 3; ++i) {
      parts[i] = {read_filter(kWeight, 3 * channel_ + i), take_row(), take_row()};
    }
    const Filter mixer = read_filter(kMixer, channel_);
    const double skip = read_bias();
    double* const z = take_row();
    double* const mixed = take_row();
    double* const dy = take_row();
    double* const dz = take_row();
    double* const dp = take_row();
    double* const dx = take_row();
    const int64_t count = p_.tokens;
    const auto multiply = [count](const double* a, const double* b, double* product) {
      for (int64_t t = 0; t < count; ++t) product[t] = a[t] * b[t];
    };
    double skip_gradient = 0;
    for (int64_t batch = 0; batch < p_.batch; ++batch) {
      for (int i = 0; i < 3; ++i) {
        read({kX, batch, 3 * channel_ + i}, count, parts[i].x);
        std::fill_n(parts[i].value, count, 0);
        convolve(parts[i].x, parts[i].filter.taps, p_.width, count, parts[i].value);
      }
      multiply(parts[1].value, parts[2].value, z);
      std::fill_n(mixed, count, 0);
      convolve(z, &skip, 1, count, mixed);
      convolve(z, mixer.taps, p_.mixer_width, count, mixed);
      if (!p_.is_backward()) {
        multiply(parts[0].value, mixed, mixed);
        write(mixed, count, {kOutput, batch, channel_});
        continue;
      }
      read({kOutputGradient, batch, channel_}, count, dy);
      multiply(dy, parts[0].value, dp);
      std::fill_n(dz, count, 0);
      differentiate(z, &skip, 1, count, dp, dz, &skip_gradient);
      differentiate(z, mixer.taps, p_.mixer_width, count, dp, dz, mixer.gradient);
      for (int i = 0; i < 3; ++i) {
        multiply(i == 0 ? dy : dz, i == 0 ? mixed : parts[3 - i].value, dp);
        std::fill_n(dx, count, 0);
        const Filter& filter = parts[i].filter;
        differentiate(parts[i].x, filter.taps, p_.width, count, dp, dx, filter.gradient);
        write(dx, count, {kXGradient, batch, 3 * channel_ + i});
      }
    }
    for (int i = 0; i < 3; ++i) {
      write(parts[i].filter.gradient, p_.width, {kWeightGradient, 0, 3 * channel_ + i});
    }
    write(mixer.gradient, p_.mixer_width, {kMixerGradient, 0, channel_});
    write_bias_gradient(skip_gradient);
  }

  void run_fft(const CpuFft& fft) {
    const int64_t taps = std::min(p_.width, p_.tokens);
    const auto transform = [&](const Row& row, int64_t count, double* spectrum) {
      std::fill_n(spectrum, 2 * fft.size(), 0);
      read(row, count, spectrum);
      fft.forward(spectrum);
    };
    double* const filter = take_row();
    double* const x = take_row();
    double* const dy = take_row();
    double* const result = take_row();
    double* const dw = take_row();
    transform({kWeight, 0, channel_}, taps, filter);
    for (int64_t batch = 0; batch < p_.batch; ++batch) {
      transform({kX, batch, channel_}, p_.tokens, x);
      std::fill_n(result, 2 * fft.size(), 0);
      if (p_.is_backward()) {
        transform({kOutputGradient, batch, channel_}, p_.tokens, dy);
        fft.add_product(dy, x, true, dw);
      }
      fft.add_product(p_.is_backward() ? dy : x, filter, p_.is_backward(), result);
      fft.inverse(result);
      write(result, p_.tokens, {p_.is_backward() ? kXGradient : kOutput, batch, channel_});
    }
    if (!p_.has(kWeightGradient)) return;
    fft.inverse(dw);
    std::fill(dw + taps, dw + p_.width, 0);
    write(dw, p_.width, {kWeightGradient, 0, channel_});
  }

 private:
  struct Row {
    Role role;
    int64_t batch, channel, start = 0;
  };
  struct Filter {
    double *taps, *gradient;
  };

  /// Zeros, with zeros before them.
  double* take_row() {
    double* const row = free_ + scratch_.history;
    free_ = std::fill_n(free_, scratch_.history + scratch_.length, 0);
    return row;
  }

  [[nodiscard]] cpu::Elements elements(const Row& row) const {
    const graph::Operand& operand = p_[row.role];
    const auto& strides = operand.strides;
    return {execution_.addresses[operand.id], operand.type,
            row.batch * strides[0] + row.channel * strides[1] + row.start * strides[2], strides[2]};
  }

  /// A role that has no tensor gives zeros. Spoils up to `kSlack` doubles after the last.
  void read(const Row& row, int64_t count, double* to) const {
    if (p_.has(row.role)) return cpu::read(elements(row), count, to);
    std::fill_n(to, count, 0);
  }

  void write(const double* from, int64_t count, const Row& row) const {
    if (p_.has(row.role)) cpu::write(from, count, elements(row));
  }

  Filter read_filter(Role role, int64_t channel) {
    const Filter filter = {take_row(), take_row()};
    read({role, 0, channel}, p_[role].dims[2], filter.taps);
    return filter;
  }

  [[nodiscard]] double read_bias() const {
    return p_.has(kBias) ? cpu::read_one<double>(elements({kBias, 0, channel_})) : 0;
  }

  void write_bias_gradient(double sum) const {
    if (p_.has(kBiasGradient)) cpu::write_one(sum, elements({kBiasGradient, 0, channel_}));
  }

  [[nodiscard]] int64_t integer(Role role, int64_t index, int64_t batch = 0) const {
    const auto& strides = p_[role].strides;
    return cpu::integer_at(execution_, p_[role], batch * strides.front() + index * strides.back());
  }

  /// Calls `body(number, batch, start, count)`. Tokens of no sequence get zeros.
  template <class Body>
  void for_each_sequence(const Body& body) {
    if (p_.has(kOffsets)) {
      const double* const zeros = take_row();
      const Role result = p_.is_backward() ? kXGradient : kOutput;
      int64_t start = std::clamp<int64_t>(integer(kOffsets, 0), 0, p_.tokens);
      write(zeros, start, {result, 0, channel_});
      for (int64_t number = 0; number < p_.sequences; ++number) {
        const int64_t end = std::clamp(integer(kOffsets, number + 1), start, p_.tokens);
        body(number, 0, start, end - start);
        start = end;
      }
      return write(zeros, p_.tokens - start, {result, 0, channel_, start});
    }
    for (int64_t batch = 0; batch < p_.batch; ++batch) {
      int64_t start = 0;
      for (int64_t t = 1; p_.has(kIds) && t < p_.tokens; ++t) {
        if (integer(kIds, t, batch) == integer(kIds, start, batch)) continue;
        body(batch, batch, start, t - start);
        start = t;
      }
      body(batch, batch, start, p_.tokens - start);
    }
  }

  const Problem& p_;
  const Execution& execution_;
  int64_t channel_;
  Scratch scratch_;
  double* free_;
};

class CpuCausalConv final : public Executable {
 public:
  CpuCausalConv(Problem problem, Knobs knobs)
      : problem_(std::move(problem)),
        doubles_(Scratch(problem_).doubles()),
        fft_(problem_.form == Form::kFft ? CpuFft::size_for(problem_.tokens, problem_.width) : 1) {
    // Gives each thread at least the few microseconds of work that calling on it costs.
    constexpr double kElementsPerThread = 1 << 12;
    const double elements = static_cast<double>(problem_.batch * problem_.channels) *
                            static_cast<double>(problem_.tokens);
    threads_ = static_cast<int>(
        std::clamp<double>(elements / kElementsPerThread, 1, cpu::default_thread_count()));
    take_knob(knobs, "threads", threads_, 1, cpu::kMostThreads);
    refuse_unknown_knobs(knobs, "cpu");
    cpu::reserve_threads(threads_);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return threads_ * doubles_ * sizeof(double);
  }

  void run(const Execution& execution) const override {
    cpu::parallel_for(problem_.channels, threads_, [&](int64_t index, int worker) {
      Channel channel(problem_, execution, index,
                      static_cast<double*>(execution.workspace) + worker * doubles_);
      switch (problem_.form) {
        case Form::kDirect:
          return channel.run_direct();
        case Form::kUpdate:
          return channel.run_update();
        case Form::kBackToBack:
          return channel.run_back_to_back();
        case Form::kFft:
          return channel.run_fft(fft_);
      }
    });
  }

 private:
  Problem problem_;
  int64_t doubles_;
  CpuFft fft_;
  int threads_ = 1;
};

std::optional<std::string> decline(const Problem& /*problem*/, Device device) {
  if (device.kind != Device::Kind::kCpu) return "it needs tensors in host memory";
  return std::nullopt;
}

std::unique_ptr<Executable> build(const Problem& problem, Device /*device*/, const Knobs& knobs) {
  return std::make_unique<CpuCausalConv>(problem, knobs);
}

}  // namespace

const CausalConvEngine kCpuCausalConv = {.name = "cpu", .decline = decline, .build = build};

}  // namespace treadle::engines
