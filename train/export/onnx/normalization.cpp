#include "train/export/onnx/normalization.h"

namespace tapeline::exporting {
namespace {

constexpr DType kWide = DType::Float64;

struct ScalingNames {
  Name offset, scale;
};

/// The statistics of each sample's channels. They are float64, as in `predict`, so that a flat image comes out as 0.
class Statistics {
 public:
  /// `weights` is 1 where `valid` holds and else 0, and `x` is finite.
  Statistics(OnnxGraph& graph, Name x, Name valid, const Name& weights, int rank)
      : graph_(graph),
        x_(std::move(x)),
        valid_(std::move(valid)),
        weights_(weights),
        axes_(counting(2, rank)),
        count_(graph.reduce("ReduceSum", weights, axes_)) {}

  ScalingNames zscore() {
    const Name x = op("Mul", graph_.cast(x_, kWide), weights_), count = op("Max", count_, number(1));
    const Name mean = op("Div", graph_.reduce("ReduceSum", x, axes_), count);
    const Name offsets = op("Mul", op("Sub", x, mean), weights_);
    return {mean,
            graph_.add("Sqrt", {op("Div", graph_.reduce("ReduceSum", op("Mul", offsets, offsets), axes_), count)})};
  }

  /// The 1st and the 99.8th.
  ScalingNames percentiles() {
    const auto [low, least] = near_end(0.01, false);
    const auto [high, most] = near_end(0.002, true);
    const Name scale = graph_.add("Where", {op("Greater", high, low), op("Sub", high, low), op("Sub", most, least)});
    const Name has_data = op("Greater", count_, number(0));
    return {graph_.add("Where", {has_data, low, number(0)}), graph_.add("Where", {has_data, scale, number(0)})};
  }

 private:
  Name op(const char* name, const Name& a, const Name& b) { return graph_.add(name, {a, b}); }
  Name number(double value) { return graph_.scalar(value, kWide); }

  /// The value at this share of the way from the least or the largest, and that extreme. Only that end is sorted.
  std::pair<Name, Name> near_end(double share, bool from_largest) {
    const auto flat = [&](const Name& x) { return op("Reshape", x, graph_.integers({0, 0, -1})); };
    const Name values = flat(graph_.add("Where", {valid_, x_, graph_.scalar(from_largest ? -INFINITY : INFINITY)}));
    const Name pixels = graph_.sizes(values, 2, 3);
    const Name wanted =
        graph_.cast(op("Add", op("Mul", graph_.cast(pixels, kWide), number(share)), number(2)), DType::Int64);
    const Name sorted =
        graph_.add("TopK", {values, op("Min", wanted, pixels)}, {{"largest", int64_t{from_largest}}}, 2);
    const auto at = [&](const Name& rank) {
      const Name value =
          graph_.add("GatherElements", {sorted, flat(graph_.cast(rank, DType::Int64))}, {{"axis", int64_t{2}}});
      return op("Reshape", graph_.cast(value, kWide), graph_.add("Shape", {count_}));
    };
    const Name last = op("Max", op("Sub", count_, number(1)), number(0));
    const Name rank = op("Mul", last, number(share)), before = graph_.add("Floor", {rank});
    const Name first = at(before), second = at(op("Min", op("Add", before, number(1)), last));
    return {op("Add", first, op("Mul", op("Sub", second, first), op("Sub", rank, before))),
            at(op("Mul", last, number(0)))};
  }

  OnnxGraph& graph_;
  Name x_, valid_, weights_;
  Integers axes_;
  Name count_;
};

Name has_data(OnnxGraph& graph, const Name& image, const DataSpec& spec, SampleType type) {
  Name missing = graph.add("IsNaN", {image});
  if (spec.nodata && !std::isnan(*spec.nodata)) {
    Name is_mark = graph.add("Equal", {image, graph.scalar(*spec.nodata)});
    if (marks_whole_colors(spec, type))
      is_mark = graph.cast(graph.reduce("ReduceMin", graph.cast(is_mark, DType::Float32), {1}), DType::Bool);
    missing = graph.add("Or", {missing, is_mark});
  }
  return graph.add("Not", {missing});
}

/// The opposite of `black_border`: whether a pixel has one that is not black on each side in its row, or is one.
Name is_inside(OnnxGraph& graph, const Name& image, int rank) {
  const Name is_lit = graph.add("Not", {graph.add("Equal", {image, graph.scalar(0)})});
  const Name lit = graph.reduce("ReduceMax", graph.cast(is_lit, DType::Float32), {1});
  const auto seen_from = [&](int64_t end) {
    return graph.add("CumSum", {lit, graph.scalar(rank - 1, DType::Int64)}, {{"reverse", end}});
  };
  const Name inside = graph.add("Greater", {graph.add("Min", {seen_from(0), seen_from(1)}), graph.scalar(0)});
  // Black that is common inside too, or is nearly all, is background.
  const auto share = [&](const Name& x, double factor) {
    return graph.add(
        "Mul", {graph.reduce("ReduceMean", graph.cast(x, kWide), counting(2, rank)), graph.scalar(factor, kWide)});
  };
  const Name is_common = graph.add("Greater", {share(inside, 99), share(lit, 100)});
  const Name is_all = graph.add("Less", {share(inside, 8), graph.scalar(1, kWide)});
  return graph.add("Or", {inside, graph.add("Or", {is_common, is_all})});
}

}  // namespace

bool marks_whole_colors(const DataSpec& spec, SampleType type) {
  const bool is_a_byte = spec.nodata && *spec.nodata >= 0 && *spec.nodata <= UINT8_MAX;
  return is_a_byte && spec.in_channels == 3 && type == SampleType::UInt8 && spec.channel_files.empty();
}

Name channel_numbers(OnnxGraph& graph, const std::vector<double>& values, int rank) {
  Integers shape(rank - 1, 1);
  shape[0] = std::ssize(values);
  return graph.numbers(values, shape, kWide);
}

Normalized add_normalization(OnnxGraph& graph, const Name& image, int rank, const DataSpec& spec, SampleType type) {
  const Normalizer& normalizer = spec.steps.normalizer;
  const auto for_channels = [&](const auto& value_of) {
    std::vector<double> values;
    for (const ChannelNormalization& rule : normalizer.channels) values.push_back(value_of(rule));
    return channel_numbers(graph, values, rank);
  };
  const Name has_value = has_data(graph, image, spec, type);
  const Name valid =
      normalizer.skips_border() ? graph.add("And", {has_value, is_inside(graph, image, rank)}) : has_value;
  const Name weights = graph.cast(valid, kWide);
  Name x = graph.add("Where", {valid, image, graph.scalar(0)});
  if (std::ranges::any_of(normalizer.channels, [](const auto& rule) { return rule.clip.has_value(); })) {
    const Name low = for_channels([](const auto& rule) { return rule.clip ? (*rule.clip)[0] : -HUGE_VAL; });
    const Name high = for_channels([](const auto& rule) { return rule.clip ? (*rule.clip)[1] : HUGE_VAL; });
    x = graph.add("Min", {graph.add("Max", {x, graph.cast(low, DType::Float32)}), graph.cast(high, DType::Float32)});
  }

  const auto unit = [&](const auto& rule) {
    return rule.method == Normalization::ImageNet ? normalizer.white_of(type) : 1;
  };
  ScalingNames scaling;
  if (!std::ranges::all_of(normalizer.channels, is_per_image, &ChannelNormalization::method)) {
    scaling = {for_channels([&](const auto& rule) { return rule.mean * unit(rule); }),
               for_channels([&](const auto& rule) { return rule.std * unit(rule); })};
  }
  for (const Normalization method : {Normalization::ZScore, Normalization::Percentile}) {
    if (!normalizer.uses(method)) continue;
    Statistics statistics(graph, x, valid, weights, rank);
    ScalingNames own = method == Normalization::ZScore ? statistics.zscore() : statistics.percentiles();
    if (method == Normalization::ZScore && std::ranges::any_of(normalizer.channels, &ChannelNormalization::least_std)) {
      const Name scale = graph.add("Max", {own.scale, for_channels([](const auto& rule) { return rule.least_std; })});
      const Name background = for_channels([](const auto& rule) { return rule.background; });
      own = {graph.add("Sub", {own.offset, graph.add("Mul", {background, graph.add("Sub", {scale, own.scale})})}),
             scale};
    }
    if (!scaling.offset.empty()) {
      const Name applies =
          graph.cast(for_channels([&](const auto& rule) { return rule.method == method; }), DType::Bool);
      own = {graph.add("Where", {applies, own.offset, scaling.offset}),
             graph.add("Where", {applies, own.scale, scaling.scale})};
    }
    scaling = own;
  }
  scaling.scale = graph.add("Max", {scaling.scale, graph.scalar(normalizer.smallest_scale, kWide)});

  const Name offsets = graph.add("Mul", {graph.add("Sub", {graph.cast(x, kWide), scaling.offset}), weights});
  const Name has_any = graph.cast(graph.reduce("ReduceMax", graph.cast(has_value, DType::Float32), {1}), DType::Bool);
  return {graph.cast(graph.add("Div", {offsets, scaling.scale}), DType::Float32), scaling.offset, scaling.scale,
          graph.add("Where", {has_any, graph.scalar(0), graph.scalar(NAN)})};
}

}  // namespace tapeline::exporting
