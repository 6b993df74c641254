#pragma once

// The core library, but for <tapeline/op_check.h> and <tapeline/eigen.h>.

#include <tapeline/autocast.h>
#include <tapeline/autograd.h>
#include <tapeline/capture.h>
#include <tapeline/ema.h>
#include <tapeline/execution.h>
#include <tapeline/grad_scaler.h>
#include <tapeline/layers.h>
#include <tapeline/losses.h>
#include <tapeline/math.h>
#include <tapeline/op.h>
#include <tapeline/ops.h>
#include <tapeline/optimizer.h>
#include <tapeline/random.h>
#include <tapeline/safetensors.h>
#include <tapeline/schedule.h>
#include <tapeline/tensor.h>
#include <tapeline/unet.h>
