// A released path, kept for the programs that include it.
#pragma once

#include "torch_ops/core/gemm/sm90/cost_model.h"
#include "torch_ops/core/sm90_geometry.h"
