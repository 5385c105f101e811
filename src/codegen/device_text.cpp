#include "codegen/device_text.h"

#include <bit>

#include "support/text.h"

namespace treadle::codegen {
namespace {

using support::concat;

// Floats are written as their bits, which is exact and covers infinity and NaN.
std::string literal(double value, DataType type) {
  if (type == DataType::kFloat64) {
    return concat("fn::double_from_bits(", std::bit_cast<std::uint64_t>(value), "ULL)");
  }
  if (type == DataType::kFloat32) {
    return concat("treadle::tile::float_from_bits(",
                  std::bit_cast<std::uint32_t>(static_cast<float>(value)), "U)");
  }
  return concat("static_cast<", device_type(type), ">(",
                static_cast<std::uint64_t>(static_cast<std::int64_t>(value)), "ULL)");
}

std::string text_of(const Term& term, bool is_exact) {
  if (term.op == Op::kInput) return concat("read(fn::Slot<", term.detail, ">{})");
  if (term.op == Op::kConstant) return literal(term.constant(), term.type);
  std::string text = is_exact ? "treadle::pointwise::" : "fn::";
  if (term.op == Op::kCast || term.op == Op::kRound) {
    text += concat(term.op == Op::kCast ? "cast<" : "round_to<", device_type(term.type), ">");
  } else {
    text += facts_of(term.op).function;
  }
  const char* separator = "(v";
  for (const int argument : term.arguments) {
    if (argument >= 0) text += separator + std::to_string(argument);
    separator = ", v";
  }
  return text + ")";
}

}  // namespace

std::string device_type(DataType type) {
  switch (type) {
    case DataType::kFloat64:
      return "double";
    case DataType::kFloat32:
      return "float";
    case DataType::kFloat16:
      return "treadle::tile::Float16";
    case DataType::kBFloat16:
      return "treadle::tile::BFloat16";
    case DataType::kInt32:
      return "int";
    case DataType::kInt64:
      return "long long";
    case DataType::kFloat8E4M3:
      return "treadle::tile::Float8E4M3";
    case DataType::kFloat8E5M2:
      return "treadle::tile::Float8E5M2";
    case DataType::kInt8:
      return "signed char";
    case DataType::kUInt8:
    case DataType::kFloat4E2M1:
    case DataType::kInt4:
    case DataType::kFloat8E8M0:
      return "unsigned char";
    case DataType::kBool:
      break;
  }
  return "bool";
}

std::string device_function(const Expression& expression, const std::string& name,
                            Accuracy accuracy, const std::vector<bool>& exact) {
  std::string text = "struct " + name +
                     " {\n  template <class Read, class Write>\n"
                     "  static __forceinline__ void apply(const Read& read, const Write& write) {\n"
                     "    namespace fn = treadle::pointwise";
  text += accuracy == Accuracy::kFull ? ";\n" : "::approximate;\n";
  for (const int index : expression.reach(expression.results())) {
    const Term& term = expression.terms()[index];
    text += concat("    const ", device_type(held_as(term.type)), " v", index, " = ",
                   text_of(term, !exact.empty() && exact[index]), ";\n");
  }
  for (std::size_t i = 0; i < expression.results().size(); ++i) {
    text += concat("    write(fn::Slot<", i, ">{}, v", expression.results()[i], ");\n");
  }
  return text + "  }\n};\n";
}

}  // namespace treadle::codegen
