#pragma once

#include "ops/kernels/cpu/conv/winograd_images.h"

namespace tapeline::cpu::winograd {

/// The points of one box at a time: the source's, and x's, whose place the result's then take.
/// Depth taps are folded into the sum over channels.
class Block {
 public:
  struct Layouts {
    Layouts(const Problem& problem, int64_t source_panel, int64_t result_panel);
    int64_t size() const { return sources.size + results.size; }

    /// The source's planes go round a ring of this many.
    int64_t slots;
    PointLayout sources, results;
  };

  Block(const Problem& problem, const Layouts& layouts, float* memory);

  const TileBox& box() const { return box_; }
  /// Through a volume, the source planes that the last box also needed are still there.
  void move_to(const TileBox& box);
  Range new_source_planes() const { return new_source_planes_; }

  // These take rows of tiles, which count through the new source planes or through the box's own.
  void read_source(Images& images, Range rows) const;
  void read_x(Images& images, Range rows) const;
  void write_result(Images& images, Range rows) const;

  /// Gives or adds some taps and source channels to some of the result's tiles and channels. `filters` has their rows,
  /// tap after tap.
  void multiply_filters(Range tiles, Range taps, Range sources, Range results, Matrices filters, bool accumulate,
                        Prefetcher& prefetcher) const;
  /// Puts the box's share of some channels of the weight's gradient into a tensor of that shape.
  void multiply_x(int64_t tap, Range sources, Range results, float* weight_gradient, Prefetcher& prefetcher) const;

 private:
  int64_t source_row(int64_t plane) const { return (plane - ring_start_) % slots_ * box_.tiles_per_plane(); }
  int64_t result_row(int64_t plane) const { return (plane - box_.planes.begin) * box_.tiles_per_plane(); }
  int64_t first_tile(const Images& images, int64_t row) const;
  bool continues(int64_t first, int64_t plane, Range taps) const;

  const Problem& problem_;
  TileBox box_;
  Range new_source_planes_;
  int64_t slots_;
  int64_t ring_start_ = 0;
  Points sources_, results_;
};

}  // namespace tapeline::cpu::winograd
