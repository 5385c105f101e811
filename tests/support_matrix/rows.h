// The rows of the support matrix. Each describes a small graph, which the engines are asked to run.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "treadle/graph.h"

namespace treadle::support_matrix {

using Dims = std::vector<std::int64_t>;

/// A graph under construction, for one of a row's types.
struct Probe {
  DataType type;
  Graph graph = {};

  Tensor input(const Dims& dims) { return input(dims, type); }
  Tensor input(const Dims& dims, DataType of) { return graph.input({of, dims}); }
  Tensor indices(const Dims& dims) { return input(dims, DataType::kInt32); }
};

struct Row {
  /// Markdown.
  std::string title;
  std::vector<DataType> types;
  /// Returns the result to store.
  std::function<Tensor(Probe&)> describe;
};

std::vector<Row> rows();

}  // namespace treadle::support_matrix
