#include <gtest/gtest.h>
#include <tapeline/files.h>
#include <tapeline/op_check.h>
#include <tapeline/tapeline.h>

#include <cmath>
#include <numeric>

#include "tests/data/scratch.h"
#include "train/imaging/data/sample_data.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

class Manual : public ScratchTest {};

std::vector<fs::path> pages() {
  std::vector<fs::path> found{fs::path(SOURCE_FOLDER) / "README.md"};
  for (const auto& entry : fs::directory_iterator(fs::path(SOURCE_FOLDER) / "docs")) {
    if (entry.path().extension() == ".md") found.push_back(entry.path());
  }
  return found;
}

/// Each stretch of text from after an `opening` to the next `closing`.
std::vector<std::string> between(const std::string& text, const std::string& opening, const std::string& closing) {
  std::vector<std::string> found;
  for (size_t start = text.find(opening); start != std::string::npos; start = text.find(opening, start)) {
    start += opening.size();
    found.push_back(text.substr(start, text.find(closing, start) - start));
  }
  return found;
}

TEST_F(Manual, PolicyTableListsEveryOpThatIsCast) {
  const std::string page = read_file(SOURCE_FOLDER "/docs/precision-and-fusion.md");
  for (const Op* op : registered_ops()) {
    for (const CastPolicy policy : {CastPolicy::Lower, CastPolicy::Float32, CastPolicy::Promote}) {
      const std::string row = between(page, "\n| `" + to_string(policy) + "` |", "\n").at(0);
      const bool is_listed = row.find('`' + op->name() + '`') != std::string::npos;
      EXPECT_EQ(is_listed, op->definition().cast_policy == policy) << op->name();
    }
  }
}

TEST_F(Manual, CodeRuns) {
  const fs::path before = fs::current_path();
  fs::current_path(root);
  write_sample_data("data");
  int blocks = 0;
#undef assert
#define assert(...) EXPECT_TRUE((__VA_ARGS__))
#include "manual_blocks.inc"
  fs::current_path(before);
  EXPECT_GT(blocks, 0);
}

TEST_F(Manual, ConfigsParse) {
  int blocks = 0;
  for (const fs::path& page : pages()) {
    for (const std::string& yaml : between(read_file(page), "```yaml\n", "```")) {
      EXPECT_NO_THROW(parse_config(yaml, page, {"data.train={images: images, targets: masks}"})) << yaml;
      ++blocks;
    }
  }
  EXPECT_GT(blocks, 0);
}

TEST_F(Manual, LinksLeadToFiles) {
  for (const fs::path& page : pages()) {
    for (const std::string& link : between(read_file(page), "](", ")")) {
      const bool is_code_or_remote = link.find_first_of(" :") != std::string::npos;
      EXPECT_TRUE(is_code_or_remote || fs::exists(page.parent_path() / link.substr(0, link.find('#')))) << page << link;
    }
  }
}

}  // namespace
}  // namespace tapeline
