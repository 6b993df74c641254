// The parts of a report that show an evaluation. Those without content are left out.
#pragma once

#include <tapeline/page.h>

#include "train/imaging/report/gallery.h"
#include "train/imaging/report/score_tables.h"

namespace tapeline {

void add_scores(Page& page, const std::string& heading, const Evaluation& evaluation, const std::vector<Color>& colors);
void add_cases(Page& page, const std::string& heading, const std::vector<const Preview*>& cases,
               const std::string& metric);
void add_image_table(Page& page, const Evaluation& evaluation);

}  // namespace tapeline
