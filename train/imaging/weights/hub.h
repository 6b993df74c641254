#pragma once

#include <tapeline/monitor.h>

#include <filesystem>

namespace tapeline {

/// The model.safetensors of a repository on the Hugging Face hub.
struct HubFile {
  std::string repository;
  std::string sha256;
  int64_t bytes = 0;
};

/// Throws InputError for an unknown encoder.
HubFile imagenet_file(const std::string& encoder);

/// The cache that the hub's own client uses, by the same variables of the environment.
std::filesystem::path hub_cache();

/// A file in that cache with the right hash, downloaded if need be. Throws an InputError that says which file to bring.
std::filesystem::path fetch(const HubFile& file, Monitor& monitor);

}  // namespace tapeline
