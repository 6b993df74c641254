// Finds the cases in what a user gives a trained model.
#include <tapeline/check.h>
#include <tapeline/text.h>

#include "train/imaging/data/listing.h"
#include "train/imaging/images/reading.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

/// A path without its last `count` names, and those names.
std::pair<fs::path, fs::path> split_end(fs::path path, int64_t count) {
  fs::path end;
  for (; count > 0 && path.has_filename(); --count, path = path.parent_path())
    end = end.empty() ? path.filename() : path.filename() / end;
  return {path, end};
}

/// Gathers files into cases that have one for each channel.
class ChannelJoiner {
 public:
  explicit ChannelJoiner(const std::vector<std::string>& patterns) : patterns_(patterns) {}

  void add(const std::string& name, const fs::path& place, size_t channel, const fs::path& file) {
    std::vector<std::vector<fs::path>>& found = cases_[{name, place}];
    found.resize(patterns_.size());
    found[channel].push_back(file);
  }

  /// By the longest pattern that the end of its path matches. Returns false if none does.
  bool add(const ListedFile& file) {
    std::optional<size_t> channel;
    fs::path name, place;
    for (size_t c = 0; c < patterns_.size(); ++c) {
      const int64_t depth = 1 + std::ranges::count(patterns_[c], '/');
      const auto [above, end] = split_end(fs::absolute(file.path).lexically_normal(), depth);
      const auto match =
          match_pattern(patterns_[c], is_image_name(patterns_[c]) ? end.string() : without_extension(end));
      if (!match || (channel && patterns_[*channel].size() >= patterns_[c].size())) continue;
      std::tie(channel, name, place) = std::tuple(c, split_end(file.key, depth).first / match->id, above);
    }
    if (channel) add(name, place, *channel, file.path);
    return channel.has_value();
  }

  std::vector<CaseFiles> cases(Findings& findings) const {
    std::vector<CaseFiles> whole;
    for (const auto& [key, found] : cases_) {
      CaseFiles files{key.first};
      for (const std::vector<fs::path>& candidates : found)
        files.images.insert(files.images.end(), candidates.begin(), candidates.end());
      const auto odd = std::ranges::find_if(found, [](const auto& candidates) { return candidates.size() != 1; });
      if (odd == found.end()) {
        whole.push_back(std::move(files));
        continue;
      }
      findings.problems.push_back(fmt::format("{}: its case has {} files for the model's channel {}",
                                              files.images[0].string(), odd->size(), patterns_[odd - found.begin()]));
    }
    return whole;
  }

 private:
  const std::vector<std::string>& patterns_;
  /// By name and folder, the files for each channel.
  std::map<std::pair<std::string, fs::path>, std::vector<std::vector<fs::path>>> cases_;
};

}  // namespace

std::vector<CaseFiles> find_inputs(const std::vector<fs::path>& inputs, const std::vector<std::string>& channel_files,
                                   Findings& findings) {
  std::vector<Listing> listings;
  for (const fs::path& input : inputs) listings.emplace_back(input, findings);
  const bool one_for_each_channel =
      listings.size() == channel_files.size() && std::ranges::all_of(listings, &Listing::has_ids);
  ChannelJoiner joiner(channel_files);
  std::vector<CaseFiles> single;
  for (size_t i = 0; i < listings.size(); ++i) {
    for (const ListedFile& file : listings[i].files) {
      if (one_for_each_channel) {
        joiner.add(file.key, {}, i, file.path);
      } else if (!joiner.add(file)) {
        single.push_back({file.key, {file.path}});
      }
    }
  }
  const size_t problems = findings.problems.size();
  std::vector<CaseFiles> cases = joiner.cases(findings);
  if (cases.empty() && findings.problems.size() == problems) {
    cases = std::move(single);  // Each may hold all the channels.
  } else if (!single.empty()) {
    std::vector<fs::path> others;
    for (const CaseFiles& files : single) others.push_back(files.images[0]);
    findings.notes.push_back(fmt::format("the model's channels are {}, which skips {}", join(channel_files, ", "),
                                         count_and_name(others, "image")));
  }
  report_skipped(listings, cases, findings);
  return cases;
}

}  // namespace tapeline
