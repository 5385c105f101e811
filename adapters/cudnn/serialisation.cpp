#include "serialisation.h"

#include <algorithm>
#include <bit>
#include <string_view>
#include <type_traits>

#include "runtime/sha256.h"
#include "support/text.h"

namespace treadle::cudnn {
namespace {

using support::refuse;

constexpr std::string_view kMagic = "TREADLEG";
constexpr std::int64_t kVersion = 1;
constexpr std::size_t kWordBytes = 8;
constexpr std::size_t kHeaderBytes = kMagic.size() + 2 * kWordBytes;
constexpr std::size_t kMostBytes = std::size_t{64} << 20;

std::string_view text_of(std::span<const std::uint8_t> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

template <class... Parts>
[[noreturn]] void damaged(const Parts&... parts) {
  refuse("the serialised graph is damaged: ", parts...);
}

template <class T>
concept Word = std::is_integral_v<T> || std::is_enum_v<T>;

// The one statement of the layout, for both directions. Changing it needs a new version.
template <class Archive, class T>
void transfer_fields(Archive& archive, T& x) {
  using Record = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Record, TensorEntry>) {
    archive(x.name, x.uid, x.type, x.dims, x.strides, x.is_virtual, x.is_pass_by_value, x.value,
            x.ragged_offset, x.ragged_multiplier, x.reordering, x.alignment, x.vector_count,
            x.vector_dimension);
  } else if constexpr (std::is_same_v<Record, Node>) {
    archive(x.operation, x.name, x.inputs, x.outputs, x.attributes);
  } else if constexpr (std::is_same_v<Record, Description>) {
    archive(x.io_type, x.intermediate_type, x.compute_type, x.tensors, x.nodes);
  } else if constexpr (std::is_same_v<Record, PlanChoice>) {
    archive(x.engine, x.knobs);
  } else {
    archive(x.description, x.plan, x.deterministic);
  }
}

class Writer {
 public:
  Bytes bytes;

  template <class... Values>
  void operator()(const Values&... values) {
    (write(values), ...);
  }

 private:
  template <class T>
  void write(const T& value) {
    if constexpr (Word<T>) {
      const auto word = static_cast<std::uint64_t>(value);
      for (std::size_t i = 0; i < kWordBytes; ++i) bytes.push_back(word >> (8 * i));
    } else {
      transfer_fields(*this, value);
    }
  }
  void write(double value) { write(std::bit_cast<std::int64_t>(value)); }
  void write(const std::string& text) {
    write(text.size());
    bytes.insert(bytes.end(), text.begin(), text.end());
  }
  template <class T>
  void write(const std::optional<T>& value) {
    write(value.has_value());
    if (value) write(*value);
  }
  template <class... Kinds>
  void write(const std::variant<Kinds...>& value) {
    write(value.index());
    std::visit([this](const auto& held) { this->write(held); }, value);
  }
  template <class T>
  void write(const std::vector<T>& items) {
    write(items.size());
    for (const T& item : items) write(item);
  }
  template <class Key, class Value>
  void write(const std::map<Key, Value>& map) {
    write(map.size());
    for (const auto& [key, value] : map) (*this)(key, value);
  }
};

/// Nothing in the format nests without bound, so reading never recurses on the data.
class Reader {
 public:
  explicit Reader(std::span<const std::uint8_t> bytes) : rest_(bytes) {}

  template <class... Values>
  void operator()(Values&... values) {
    (read(values), ...);
  }
  [[nodiscard]] std::size_t bytes_left() const { return rest_.size(); }

 private:
  std::span<const std::uint8_t> take(std::size_t count) {
    if (count > rest_.size()) damaged("it ends inside a value");
    const auto taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }
  std::int64_t word() {
    const auto bytes = take(kWordBytes);
    std::uint64_t value = 0;
    for (std::size_t i = 0; i < kWordBytes; ++i) value |= std::uint64_t{bytes[i]} << (8 * i);
    return static_cast<std::int64_t>(value);
  }
  std::size_t at_most(std::size_t most) {
    const auto value = static_cast<std::uint64_t>(word());
    if (value > most) damaged("a count or a code is ", value, ", where the most is ", most);
    return value;
  }

  template <class T>
  void read(T& value) {
    if constexpr (Word<T>) {
      value = static_cast<T>(at_most(std::is_same_v<T, bool> ? 1 : kMostTensors));
    } else {
      transfer_fields(*this, value);
    }
  }
  void read(std::int64_t& value) { value = word(); }
  void read(double& value) { value = std::bit_cast<double>(word()); }
  void read(std::string& text) { text = text_of(take(at_most(kLongestName))); }
  template <class T>
  void read(std::optional<T>& value) {
    if (at_most(1) == 1) read(value.emplace());
  }
  template <class... Kinds>
  void read(std::variant<Kinds...>& value) {
    const std::size_t kind = at_most(sizeof...(Kinds) - 1);
    std::size_t i = 0;
    ((i++ == kind ? read(value.template emplace<Kinds>()) : void()), ...);
  }
  template <class T>
  void read(std::vector<T>& items) {
    const std::size_t most = std::is_same_v<T, Node> ? kMostNodes : kMostTensors;
    for (std::size_t left = at_most(Word<T> ? kLongestList : most); left > 0; --left) {
      read(items.emplace_back());
    }
  }
  template <class Key, class Value>
  void read(std::map<Key, Value>& map) {
    for (std::size_t left = at_most(kMostEntries); left > 0; --left) {
      Key key = {};
      read(key);
      if (!map.empty() && key <= map.rbegin()->first) damaged("a map's keys are out of order");
      read(map[key]);
    }
  }

  std::span<const std::uint8_t> rest_;
};

std::span<const std::uint8_t> unseal(std::span<const std::uint8_t> bytes) {
  if (!kMagic.starts_with(text_of(bytes).substr(0, kMagic.size()))) {
    refuse("these bytes are not a graph that Treadle serialised; it cannot read those of cuDNN ",
           "Frontend, so build the graph and serialise it again");
  }
  constexpr std::size_t kLeastBytes = kHeaderBytes + runtime::kDigestLength;
  if (bytes.size() < kLeastBytes) {
    refuse("the serialised graph is cut off: it has only ", bytes.size(), " bytes");
  }
  std::int64_t version = 0;
  std::int64_t size = 0;
  Reader(bytes.subspan(kMagic.size()))(version, size);
  if (version > kVersion) {
    throw Unsupported(support::concat("the graph was serialised in format version ", version,
                                      ", and this Treadle reads up to ", kVersion,
                                      "; upgrade it, or serialise the graph again"));
  }
  if (version < 1) damaged("its format version is ", version);
  if (static_cast<std::uint64_t>(size) > kMostBytes) {
    damaged("it claims ", size, " bytes, where the most is ", kMostBytes);
  }
  const std::size_t whole = kLeastBytes + size;
  if (bytes.size() < whole) {
    refuse("the serialised graph is cut off: it has ", bytes.size(), " of its ", whole, " bytes");
  }
  if (bytes.size() > whole) damaged(bytes.size() - whole, " bytes follow its end");
  if (runtime::sha256(text_of(bytes.first(kHeaderBytes + size))) !=
      text_of(bytes.last(runtime::kDigestLength))) {
    damaged("its checksum does not match");
  }
  return bytes.subspan(kHeaderBytes, size);
}

}  // namespace

Bytes seal(std::span<const std::uint8_t> payload) {
  if (payload.size() > kMostBytes) {
    refuse("the graph takes ", payload.size(), " bytes; the most is ", kMostBytes);
  }
  Writer writer = {Bytes(kMagic.begin(), kMagic.end())};
  writer(kVersion, payload.size());
  Bytes& bytes = writer.bytes;
  bytes.insert(bytes.end(), payload.begin(), payload.end());
  const std::string digest = runtime::sha256(text_of(bytes));
  bytes.insert(bytes.end(), digest.begin(), digest.end());
  return std::move(bytes);
}

Bytes encode(const SavedGraph& graph) {
  Writer writer;
  writer(graph);
  return seal(writer.bytes);
}

SavedGraph decode(std::span<const std::uint8_t> bytes) {
  Reader reader(unseal(bytes));
  SavedGraph graph;
  reader(graph);
  if (reader.bytes_left() > 0) damaged(reader.bytes_left(), " bytes follow its last value");
  if (!std::ranges::all_of(graph.description.tensors,
                           [](const TensorEntry& tensor) { return tensor.uid.has_value(); })) {
    damaged("a tensor has no uid");
  }
  check_structure(graph.description);
  return graph;
}

std::uint64_t short_digest(const Bytes& encoded) {
  constexpr int kHexadecimal = 16;
  return std::stoull(std::string(text_of(std::span(encoded).last(2 * kWordBytes))), nullptr,
                     kHexadecimal);
}

std::uint64_t family_of(Description description, const PlanChoice& plan) {
  for (TensorEntry& tensor : description.tensors) {
    tensor.name.clear();
    tensor.strides.clear();
    if (!tensor.dims.empty()) std::fill(tensor.dims.begin(), tensor.dims.end() - 1, 0);
  }
  for (Node& node : description.nodes) node.name.clear();
  return short_digest(encode({std::move(description), plan}));
}

}  // namespace treadle::cudnn
