// What the ONNX Runtime plugin tells the program that it is linked into.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

namespace treadle::onnx {

using EngineCalls = std::map<std::pair<std::string, std::string>, std::int64_t>;

/// How many steps of plans have run for each (operator, engine), in all sessions. A graph's capture
/// counts, and its replays do not.
EngineCalls engine_calls();

}  // namespace treadle::onnx
