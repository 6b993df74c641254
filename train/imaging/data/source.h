#pragma once

#include <tapeline/data.h>

#include "train/imaging/data/pairing.h"
#include "train/imaging/images/reading.h"

// Cases that a program or a plugin gives in place of files.
namespace tapeline {

/// In byte order of their names. What is wrong with the source becomes a problem.
std::vector<CaseFiles> cases_of(const Component& source, Findings& findings);

/// Checks an image that was made in memory, and treats it as `read_image_as` would its file. Errors start with `name`.
Image as_if_read(Image image, const std::filesystem::path& name, const Reading& reading);

}  // namespace tapeline
