#pragma once

#include <functional>
#include <utility>
#include <vector>

namespace torch_ops::runtime {

// Owns what a series of driver calls has made: it undoes them, the last one first. As a member it
// also does so if its owner's constructor throws halfway.
//
// No owner of a driver resource waits for the GPU. Whoever destroys one knows that it is idle.
class Undo {
 public:
  Undo() = default;
  Undo(const Undo&) = delete;
  Undo& operator=(const Undo&) = delete;
  ~Undo() {
    for (; !steps_.empty(); steps_.pop_back()) steps_.back()();
  }

  void add(std::function<void()> step) { steps_.push_back(std::move(step)); }

 private:
  std::vector<std::function<void()>> steps_;
};

}  // namespace torch_ops::runtime
