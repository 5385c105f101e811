// Shared libraries opened at run time, and the environment variables that select them.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace treadle::runtime {

/// The variable's value, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

/// The folders that the dynamic loader searches, its cache aside.
std::vector<std::string> loader_directories();

/// A shared library that stays loaded for the rest of the process.
class Library {
 public:
  /// `name` is a path, or a name for the loader to find. Throws Error with the loader's reason.
  explicit Library(const std::string& name);

  /// The file that was loaded.
  [[nodiscard]] std::string path() const;

  /// Throws Error if the library lacks the symbol.
  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(address_of(symbol));
  }

  /// Gives null if the library lacks the symbol.
  template <class Function>
  void bind_if_present(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(find(symbol));
  }

 private:
  [[nodiscard]] void* find(const char* symbol) const;
  [[nodiscard]] void* address_of(const char* symbol) const;

  void* handle_;
};

}  // namespace treadle::runtime
