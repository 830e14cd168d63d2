#pragma once
namespace torch_ops { __attribute__((visibility("default"))) inline int g_knob[16] = {-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1};
inline int knob(int i, int fallback) { return g_knob[i] < 0 ? fallback : g_knob[i]; } }
