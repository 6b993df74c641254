// The file in which nnU-Net and the Medical Segmentation Decathlon describe a data set.
#pragma once

#include "train/imaging/data/pairing.h"

namespace tapeline {

struct DatasetJson {
  /// Throws InputError.
  explicit DatasetJson(const std::filesystem::path& file);
  /// The one that describes a folder or pattern of targets, which lies in it or beside it.
  static std::optional<DatasetJson> of_targets(const std::filesystem::path& targets);

  std::filesystem::path file;
  /// The background first. Regions share values. Empty if the file has no map of labels, as other tools' have not.
  std::vector<ClassEntry> classes;
  std::vector<MaskValue> ignore;
  std::vector<std::string> channel_names;
  /// Those that its `dataset` key lists, in place of imagesTr and labelsTr. In byte order of their names.
  std::vector<CaseFiles> cases;
};

/// The spacing that nnU-Net keeps beside a TIFF file, in "case.json" for "case.tif" or "case_0000.tif". It is empty if
/// there is none. Throws InputError.
std::vector<double> spacing_beside(const std::filesystem::path& tiff);

}  // namespace tapeline
