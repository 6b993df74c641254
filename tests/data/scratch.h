#pragma once

#include <gmock/gmock.h>
#include <tapeline/error.h>
#include <tapeline/files.h>

#include <cstdlib>

namespace tapeline {

/// A test with a folder of its own.
class ScratchTest : public testing::Test {
 protected:
  ScratchTest() {
    std::string pattern = testing::TempDir() + "tapeline größe XXXXXX";
    root = std::filesystem::canonical(mkdtemp(pattern.data()));
  }
  ~ScratchTest() override { std::filesystem::remove_all(root); }

  /// A path in the folder, whose parent exists.
  std::filesystem::path at(const std::string& name) const {
    create_folder((root / name).parent_path());
    return root / name;
  }
  std::filesystem::path put(const std::string& name, std::string_view bytes) const {
    replace_file(at(name), bytes);
    return at(name);
  }

  std::filesystem::path root;
};

/// Matches a function that throws an InputError with all these words.
template <class... Words>
auto Refuses(const Words&... words) {
  return testing::ThrowsMessage<InputError>(testing::AllOf(testing::HasSubstr(words)...));
}

}  // namespace tapeline
