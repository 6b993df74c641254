// What starting weights mean to an imaging task.
#pragma once

#include <tapeline/monitor.h>

#include "train/imaging/data/dataset.h"

namespace tapeline {

/// Lets `model.encoder_weights` name "imagenet".
void register_pretrained_encoders();

/// Says where the starting weights will flatter the score, or meet values of another scale.
void check_starting_weights(const Config& config, const Dataset& dataset, Monitor& monitor);

}  // namespace tapeline
