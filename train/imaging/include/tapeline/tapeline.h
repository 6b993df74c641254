#pragma once

// All three libraries: core, train and imaging.

#include <tapeline/config.h>
#include <tapeline/core.h>
#include <tapeline/data.h>
#include <tapeline/image.h>
#include <tapeline/plugin.h>
#include <tapeline/predictor.h>
#include <tapeline/pretrained.h>
#include <tapeline/trainer.h>
