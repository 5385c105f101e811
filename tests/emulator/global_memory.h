// Device memory is host memory. This keeps the ranges that kernels may touch.
#pragma once

#include <vector>

#include "device/instructions.h"

namespace treadle::emulator {

inline constexpr int kEveryDevice = -1;

struct Tensor {
  u64 start = 0;
  u64 bytes = 0;
  int device = 0;

  [[nodiscard]] bool holds(u64 address, u64 count) const {
    return address >= start && count <= bytes && address - start <= bytes - count;
  }
};

void add_tensor(const Tensor& tensor);

/// Removes the newest tensor at `start`. False if there is none.
bool remove_tensor(u64 start);

/// The device of the oldest tensor that holds `address`. Reports if there is none.
int device_holding(u64 address);

/// The tensors of one device, at the moment of construction.
class GlobalMemory {
 public:
  explicit GlobalMemory(int device);

  /// Reports the access unless one tensor holds all of it.
  void check(u64 address, u64 bytes, const char* what);

 private:
  std::vector<Tensor> tensors_;
  Tensor last_hit_;
};

inline u64 address_of(const void* pointer) { return reinterpret_cast<u64>(pointer); }

inline u8* pointer_to(u64 address) { return reinterpret_cast<u8*>(address); }

}  // namespace treadle::emulator
