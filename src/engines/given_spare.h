#pragma once

#include <memory>

#include "engines/engine.h"
#include "tile/scalars.h"

namespace treadle::engines {

/// Runs `fast`, and `frugal` if that lacks its spare workspace. Only `frugal` sets the least
/// workspace; if `fast` needs more, it lies wholly in the spare. They need their operands aligned
/// alike.
class GivenSpare final : public Executable {
 public:
  GivenSpare(std::unique_ptr<Executable> fast, std::unique_ptr<Executable> frugal, bool is_large)
      : fast_(std::move(fast)),
        frugal_(std::move(frugal)),
        is_large_(is_large || fast_bytes() > 0) {}

  [[nodiscard]] std::size_t workspace_bytes() const override { return frugal_->workspace_bytes(); }
  [[nodiscard]] std::size_t spare_bytes() const override {
    return fast_bytes() + fast_->spare_bytes();
  }
  [[nodiscard]] bool has_large_spare() const override { return is_large_; }
  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    return fast_->alignment(operand);
  }
  [[nodiscard]] std::string details() const override { return fast_->details(); }

  void run(const Execution& execution) const override {
    if (execution.spare == nullptr && spare_bytes() > 0) {
      frugal_->run(execution);
      return;
    }
    fast_->run({execution.addresses, fast_bytes() > 0 ? execution.spare : execution.workspace,
                execution.stream, static_cast<char*>(execution.spare) + fast_bytes()});
  }

 private:
  /// Of the spare workspace, for its own workspace.
  [[nodiscard]] std::size_t fast_bytes() const {
    if (fast_->workspace_bytes() <= frugal_->workspace_bytes()) return 0;
    return tile::round_up<std::size_t>(fast_->workspace_bytes(), 256);
  }

  std::unique_ptr<Executable> fast_, frugal_;
  bool is_large_;
};

}  // namespace treadle::engines
