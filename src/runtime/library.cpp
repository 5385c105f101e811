#include "runtime/library.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>

#include "treadle/error.h"

namespace treadle::runtime {

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::vector<std::string> loader_directories() {
  void* program = dlopen(nullptr, RTLD_LAZY);
  Dl_serinfo sizes = {};
  if (program == nullptr || dlinfo(program, RTLD_DI_SERINFOSIZE, &sizes) != 0) return {};
  // The answer is one record, followed in memory by its paths.
  std::vector<Dl_serinfo> storage(sizes.dls_size / sizeof(Dl_serinfo) + 1, sizes);
  if (dlinfo(program, RTLD_DI_SERINFO, storage.data()) != 0) return {};

  const Dl_serpath* paths = storage.front().dls_serpath;
  std::vector<std::string> directories(sizes.dls_cnt);
  for (unsigned i = 0; i < sizes.dls_cnt; ++i) directories[i] = paths[i].dls_name;
  return directories;
}

Library::Library(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) throw Error(dlerror());
}

std::string Library::path() const {
  const link_map* map = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, &map) != 0) throw Error(dlerror());
  return map->l_name;
}

void* Library::find(const char* symbol) const { return dlsym(handle_, symbol); }

void* Library::address_of(const char* symbol) const {
  void* address = find(symbol);
  if (address == nullptr) throw Error(path() + " has no function " + symbol);
  return address;
}

}  // namespace treadle::runtime
