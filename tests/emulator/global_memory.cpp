#include "global_memory.h"

#include <algorithm>
#include <iterator>
#include <mutex>

#include "fault.h"

namespace treadle::emulator {
namespace {

std::mutex tensors_mutex;
std::vector<Tensor> all_tensors;

u64 distance(const Tensor& tensor, u64 address) {
  if (address < tensor.start) return tensor.start - address;
  return address - tensor.start - std::min(tensor.bytes, address - tensor.start);
}

}  // namespace

void add_tensor(const Tensor& tensor) {
  const std::lock_guard lock(tensors_mutex);
  all_tensors.push_back(tensor);
}

bool remove_tensor(u64 start) {
  const std::lock_guard lock(tensors_mutex);
  const auto newest = std::find_if(all_tensors.rbegin(), all_tensors.rend(),
                                   [&](const Tensor& tensor) { return tensor.start == start; });
  if (newest == all_tensors.rend()) return false;
  all_tensors.erase(std::next(newest).base());
  return true;
}

int device_holding(u64 address) {
  const std::lock_guard lock(tensors_mutex);
  for (const Tensor& tensor : all_tensors) {
    if (tensor.holds(address, 1)) return tensor.device;
  }
  fail(hex(address), " is outside every tensor");
}

GlobalMemory::GlobalMemory(int device) {
  const std::lock_guard lock(tensors_mutex);
  std::copy_if(all_tensors.begin(), all_tensors.end(), std::back_inserter(tensors_),
               [&](const Tensor& tensor) {
                 return tensor.device == device || tensor.device == kEveryDevice;
               });
}

void GlobalMemory::check(u64 address, u64 bytes, const char* what) {
  if (last_hit_.holds(address, bytes)) return;
  const Tensor* nearest = nullptr;
  for (const Tensor& tensor : tensors_) {
    if (tensor.holds(address, bytes)) {
      last_hit_ = tensor;
      return;
    }
    if (nearest == nullptr || distance(tensor, address) < distance(*nearest, address)) {
      nearest = &tensor;
    }
  }
  const std::string access = text(what, " of ", bytes, " bytes at ", hex(address));
  if (nearest == nullptr) fail(access, " is outside every tensor: this device has none");
  fail(access, " is outside every tensor: it is at byte ",
       static_cast<long long>(address - nearest->start), " of the nearest, which has ",
       nearest->bytes, " bytes at ", hex(nearest->start));
}

}  // namespace treadle::emulator
