// Loading plugins.
#include <dlfcn.h>
#include <tapeline/check.h>
#include <tapeline/plugin.h>

#include <mutex>
#include <set>

#include "train/run/record.h"

namespace tapeline {

Registry<std::function<void(const std::filesystem::path&)>>& plugin_loaders() {
  static auto* registry = new Registry<std::function<void(const std::filesystem::path&)>>("plugin loader");
  return *registry;
}

std::string load_plugin(const std::filesystem::path& library) {
  static std::set<std::string> loaded;
  static std::recursive_mutex mutex;  // A plugin may load another.
  const std::scoped_lock lock(mutex);
  const std::string name = library.string();
  if (!std::filesystem::is_regular_file(library)) fail<InputError>("the plugin {} does not exist", name);
  std::string digest = file_digest(library);
  if (loaded.contains(digest)) return digest;
  if (const std::string extension = library.extension().string(); plugin_loaders().has(extension)) {
    plugin_loaders().at(extension)(library);
    return *loaded.insert(digest).first;
  } else if (extension == ".py") {
    fail<InputError>("the plugin {} needs the command that comes with tapeline's Python package", name);
  }

  // A bare name would be looked up on the library path. It stays loaded, since the registries point into it.
  void* handle = ::dlopen(std::filesystem::absolute(library).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    fail<InputError>("the plugin {} cannot be loaded: {}. Is it a shared library built against this tapeline?", name,
                     ::dlerror());
  }
  const auto entry_point = reinterpret_cast<const PluginEntry* (*)()>(::dlsym(handle, "tapeline_plugin"));
  if (entry_point == nullptr) fail<InputError>("the plugin {} has no entry point: define TAPELINE_PLUGIN()", name);
  const PluginEntry& entry = *entry_point();
  if (entry.abi_version != kPluginAbiVersion) {
    fail<InputError>("the plugin {} has ABI version {}, but this tapeline has {}: rebuild it", name, entry.abi_version,
                     kPluginAbiVersion);
  }
  try {
    entry.register_all();
  } catch (const std::exception& error) {
    fail<InputError>("the plugin {} failed to register: {}", name, error.what());
  }
  loaded.insert(digest);
  return digest;
}

}  // namespace tapeline
