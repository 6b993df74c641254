#pragma once

#include "train/imaging/data/survey.h"

namespace tapeline {

inline constexpr const char* kZeroIsNoData =
    "the masks declare 0 as no data, so it is not scored; if it is the background, set data.nodata: null";

/// Warns of each sign that classes which were guessed from the masks are not what was meant, and names the key to set.
void warn_of_guess(const std::vector<Surveyed>& cases, const ClassMap& map, Findings& findings);

}  // namespace tapeline
