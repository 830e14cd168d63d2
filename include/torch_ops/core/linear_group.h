// A released path, kept for the programs that include it.
#pragma once

#include "torch_ops/core/gemm/linear_group.h"
