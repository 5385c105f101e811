#pragma once

#include <cstdint>
#include <string>

#include "treadle/error.h"
#include "treadle/plan.h"

namespace treadle::engines {

/// Removes the knob `name`, if it is set, and stores it in `value`.
template <class Value>
void take_knob(Knobs& knobs, const char* name, Value& value, std::int64_t least, std::int64_t most,
               std::int64_t step = 1) {
  const auto knob = knobs.extract(name);
  if (knob.empty()) return;
  const std::int64_t wanted = knob.mapped();
  if (wanted < least || wanted > most || wanted % step != 0) {
    throw InvalidArgument("knob " + knob.key() + " is " + std::to_string(wanted) +
                          "; it must be from " + std::to_string(least) + " to " +
                          std::to_string(most) +
                          (step > 1 ? ", in steps of " + std::to_string(step) : ""));
  }
  value = static_cast<Value>(wanted);
}

/// For the knobs left over once an engine has taken its own.
inline void refuse_unknown_knobs(const Knobs& knobs, const std::string& engine) {
  if (knobs.empty()) return;
  throw InvalidArgument("the " + engine + " engine has no knob named " + knobs.begin()->first);
}

}  // namespace treadle::engines
