#pragma once

#include <tapeline/monitor.h>

#include <filesystem>

#pragma GCC visibility push(default)

namespace tapeline {

/// The safetensors file of timm's ImageNet weights for resnet18, resnet34 or resnet50, for ResNetUNet::load_encoder.
/// It comes from Hugging Face's cache, and is downloaded if it is not there. Throws InputError if it cannot be had.
std::filesystem::path imagenet_weights(const std::string& encoder, Monitor& monitor = Monitor::silent());

}  // namespace tapeline

#pragma GCC visibility pop
