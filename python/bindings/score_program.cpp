#include "score_program.h"

#include <charconv>
#include <iterator>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "names.h"
#include "support/text.h"
#include "treadle/error.h"

namespace treadle::python {
namespace {

using Extents = std::array<std::int64_t, 4>;

[[noreturn]] void refuse_program() {
  throw InvalidArgument("score_program is not what tracing a score_mod gives");
}

template <class Number>
Number number_of(const std::string& word) {
  Number number = 0;
  const char* const end = word.data() + word.size();
  if (std::from_chars(word.data(), end, number).ptr != end) refuse_program();
  return number;
}

/// The array as the scores see it. An indexed dim may be longer than they are.
TensorSpec spec_of(const Array& array, const std::string& axes, const Extents& extents) {
  static constexpr std::array kIndices = {"b", "h", "q_idx", "kv_idx"};
  if (axes == "-") return array.spec();
  if (std::ssize(axes) != array.rank()) refuse_program();
  TensorSpec spec = {array.type, {1, 1, 1, 1}, {0, 0, 0, 0}, {}, array.name};
  for (int dim = 0; dim < array.rank(); ++dim) {
    const auto axis = static_cast<std::size_t>(axes[dim] - '0');
    if (axis >= extents.size()) refuse_program();
    if (array.dims[dim] < extents[axis]) {
      support::refuse("score_mod indexes dim ", dim, " of a tensor of shape ", array.dims.vector(),
                      " with ", kIndices[axis], ", so that must have at least ", extents[axis],
                      " elements");
    }
    spec.dims[axis] = extents[axis];
    spec.strides[axis] += array.strides[dim];
  }
  return spec;
}

using Words = std::vector<std::string>;

std::vector<Words> lines_of(std::string_view program) {
  std::vector<Words> lines;
  std::istringstream text{std::string(program)};
  for (std::string line; std::getline(text, line);) {
    std::istringstream words(line);
    lines.emplace_back(std::istream_iterator<std::string>(words),
                       std::istream_iterator<std::string>());
    if (lines.back().empty()) refuse_program();
  }
  return lines;
}

}  // namespace

ScoreFunction add_score_function(Graph& graph, std::string_view program, const Extents& extents,
                                 Arrays arrays, std::span<Tensor> tensors) {
  std::vector<Tensor> steps;
  const auto step = [&steps](const std::string& word) {
    const auto number = number_of<std::size_t>(word);
    if (number >= steps.size()) refuse_program();
    return steps[number];
  };
  ScoreFunction function;
  for (const Words& words : lines_of(program)) {
    const auto is = [&words](const char* name, std::size_t least) {
      return words[0] == name && words.size() > least;
    };
    if (is("score", 0) || is("score_gradient", 0)) {
      steps.push_back(is("score", 0) ? graph.score() : graph.score_gradient());
    } else if (is("position", 1)) {
      steps.push_back(graph.index(graph.score(), number_of<int>(words[1])));
    } else if (is("constant", 2)) {
      steps.push_back(graph.constant(number_of<double>(words[2]), type_named(words[1])));
    } else if (is("array", 2)) {
      const auto number = number_of<std::size_t>(words[1]);
      if (number >= arrays.size() || arrays[number] == nullptr) refuse_program();
      steps.push_back(tensors[number] = graph.input(spec_of(*arrays[number], words[2], extents)));
    } else if (is("call", 3)) {
      std::vector<Tensor> arguments;
      for (std::size_t i = 3; i < words.size(); ++i) arguments.push_back(step(words[i]));
      const auto type = words[2] == "-" ? std::nullopt : std::optional(type_named(words[2]));
      steps.push_back(graph.pointwise(pointwise_named(words[1]), arguments, {type}));
    } else if (is("result", 1)) {
      function.result = step(words[1]);
    } else if (is("gradient", 1)) {
      function.gradient = step(words[1]);
    } else {
      refuse_program();
    }
  }
  return function;
}

}  // namespace treadle::python
