#include <cerrno>

#include "tests/data/scratch.h"

namespace tapeline {
namespace {

using Files = ScratchTest;

TEST_F(Files, ReadGivesWhatWasWrittenUpToALimit) {
  const std::string bytes("a\0b", 3);
  EXPECT_EQ(read_file(put("f", bytes), 3), bytes);
  EXPECT_THAT([&] { read_file(at("f"), 2); }, Refuses("limit"));
  EXPECT_EQ(read_file(put("f", "")), "");
}

TEST_F(Files, TheLongestNameCanBeReplacedAndNoNeighbourIsTouched) {
  const std::string longest(255, 'n');
  EXPECT_EQ(read_file(put(longest, "a")), "a");
  put(".f.part", "mine");
  put("f", "new");
  EXPECT_EQ(read_file(at(".f.part")), "mine");
}

TEST_F(Files, AFullDiskLeavesTheOldFileAndNothingElse) {
  put("f", "old");
  const auto write_half = [&](const std::filesystem::path& temporary) {
    replace_file(temporary, "ne");
    fail_to_write(at("f"), ENOSPC);
  };
  EXPECT_THAT([&] { replace_file_with(at("f"), write_half); },
              testing::ThrowsMessage<SystemError>(testing::HasSubstr("the disk is full")));
  EXPECT_EQ(read_file(at("f")), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(root), {}), 1);
  EXPECT_THROW(replace_file(root / "missing/f", ""), SystemError);
  EXPECT_THAT([&] { create_folder(at("f") / "g"); }, Refuses("cannot make"));
}

}  // namespace
}  // namespace tapeline
