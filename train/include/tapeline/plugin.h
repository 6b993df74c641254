// Plugins: files that add to the registries when a config lists them.
#pragma once

#include <tapeline/registry.h>

#include <filesystem>
#include <string>

#pragma GCC visibility push(default)

namespace tapeline {

/// Raised by every change to the public headers that a compiled plugin would not survive.
inline constexpr int kPluginAbiVersion = 3;

/// What a plugin's entry point gives. Its layout never changes.
struct PluginEntry {
  int abi_version;
  void (*register_all)();
};

/// Loads a shared library that has a TAPELINE_PLUGIN, runs that, and gives the file's digest. Loading the same content
/// again does nothing. A missing file or entry point, another ABI version or a taken name is an InputError.
std::string load_plugin(const std::filesystem::path& library);

/// What loads the plugins that are no shared libraries, by their extension, such as ".py".
Registry<std::function<void(const std::filesystem::path&)>>& plugin_loaders();

}  // namespace tapeline

#pragma GCC visibility pop

/// Starts the body of a plugin's entry point:
///
///     TAPELINE_PLUGIN() {
///       tapeline::register_op(...);
///       tapeline::losses().add("name", ...);
///     }
#define TAPELINE_PLUGIN()                                                                              \
  static void tapeline_register_all();                                                                 \
  extern "C" __attribute__((visibility("default"))) const ::tapeline::PluginEntry* tapeline_plugin() { \
    static const ::tapeline::PluginEntry entry{::tapeline::kPluginAbiVersion, tapeline_register_all};  \
    return &entry;                                                                                     \
  }                                                                                                    \
  static void tapeline_register_all()
