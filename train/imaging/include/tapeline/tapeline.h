#pragma once

// All three libraries: core, train and imaging.

#include <tapeline/core.h>
#include <tapeline/data.h>
#include <tapeline/formats.h>
#include <tapeline/image_task.h>
#include <tapeline/model_file.h>
#include <tapeline/plugin.h>
#include <tapeline/predictor.h>
#include <tapeline/pretrained.h>
#include <tapeline/trainer.h>
