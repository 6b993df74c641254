// Writes results so that no file of a user's is lost.
#pragma once

#include "train/imaging/predict/ensemble.h"

namespace tapeline {

/// Throws InputError if two cases would have one result, or if one of `folders` holds an input, or data of the run in
/// `run`, which need not be a run's folder.
void require_safe_outputs(const std::vector<CaseFiles>& cases, const std::vector<std::filesystem::path>& folders,
                          const std::filesystem::path& run);

std::filesystem::path result_path(const std::filesystem::path& folder, const std::string& name, const Image& result);
std::filesystem::path result_path(const std::filesystem::path& folder, const std::string& name,
                                  const std::string& extension);
/// As `write_output_with`.
bool write_result(const std::filesystem::path& file, const Image& result);
/// Removes a file if tapeline wrote it and nobody has changed it, and says whether it did.
bool remove_result(const std::filesystem::path& file);

/// What goes with the results of masks, as the options ask: the table of objects, overlays and outlines.
class Companions {
 public:
  /// Throws InputError if they cannot be made, or if the table would replace one with rows of other cases.
  Companions(const PredictOptions& options, const DataSpec& spec, const std::vector<CaseFiles>& cases,
             std::filesystem::path out);

  /// If so, `make` needs each pass's `original`.
  bool any() const { return !options_.objects.empty() || options_.overlays || !writers_.empty(); }
  std::string table_header() const;

  /// One case's part of the table.
  struct Rows {
    std::string name;
    std::string text;
    /// Of their lengths.
    std::string unit;
  };
  struct Made {
    Rows rows;
    std::string overlay;
    Outlines outlines;
  };
  Made make(const std::string& name, const ModelCase& input) const;
  /// All but the table. If they follow a result that `replaced` another, those that are not written again are removed.
  void write(const std::string& name, const Made& made, bool replaced) const;
  void write_table(const std::vector<Rows>& table, Monitor& monitor) const;

 private:
  const PredictOptions& options_;
  const DataSpec& spec_;
  std::filesystem::path out_;
  /// By their extensions.
  std::map<std::string, OutlineWriter> writers_;
};

}  // namespace tapeline
