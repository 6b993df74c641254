#include <cerrno>
#include <fstream>
#include <future>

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

TEST_F(Files, AnOutputReplacesOnlyAnUnchangedOutput) {
  write_output(root / "new/f", "first");
  write_output(root / "new/f", "second");
  EXPECT_EQ(read_file(at("new/f")), "second");
  std::ofstream(at("new/f"), std::ios::app) << ", with my notes";
  put("mine", "mine");
  std::filesystem::create_symlink("nowhere", at("link"));
  for (const char* name : {"new/f", "mine", "link", "new"})
    EXPECT_THAT([&] { write_output(at(name), "third"); }, Refuses(name, "is kept"));
  EXPECT_EQ(read_file(at("new/f")), "second, with my notes");
  EXPECT_NO_THROW(write_output(at("mine"), "mine"));
  EXPECT_FALSE(is_replaceable(at("mine")));
}

TEST_F(Files, AnOutputOfTwoFilesAppearsWholeOrNotAtAll) {
  const auto write_both = [](const std::filesystem::path& draft) {
    for (const char* name : {"a.mhd", "a.raw"})
      write_stream(draft.parent_path() / name, [](std::ostream& stream) { stream << "new"; });
  };
  put("a.raw", "mine");
  EXPECT_THAT([&] { write_output_with(at("a.mhd"), write_both); }, Refuses("a.raw", "is kept"));
  EXPECT_FALSE(is_taken(at("a.mhd")));
  std::filesystem::remove(at("a.raw"));
  EXPECT_TRUE(write_output_with(at("a.mhd"), write_both));
  EXPECT_EQ(read_file(at("a.raw")), "new");
  EXPECT_FALSE(write_output_with(at("a.mhd"), write_both));
}

TEST_F(Files, WritersOfOneFileTakeTurns) {
  const auto write_often = [&](char letter) {
    for (int time = 0; time < 10; ++time) write_output(root / "f", std::string(1000 + time, letter));
  };
  std::array others = {std::async(std::launch::async, write_often, 'a'),
                       std::async(std::launch::async, write_often, 'b')};
  write_often('c');
  for (auto& other : others) other.get();
  EXPECT_EQ(read_file(at("f")).size(), 1009);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(root), {}), 1);
}

}  // namespace
}  // namespace tapeline
