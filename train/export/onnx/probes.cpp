#include "train/export/onnx/probes.h"

#include <tapeline/autograd.h>
#include <tapeline/ops.h>

namespace tapeline::exporting {
namespace {

/// Each axis takes this many lengths, one stride apart.
constexpr int64_t kLengths = 64;
constexpr int64_t kLongestSide = 16384;
constexpr int64_t kMostPixels = int64_t{1} << 27;

/// [N, C, ...], the smallest first. The other axes and the batch vary too, so that no two sizes can be confused.
std::vector<Shape> probe_shapes(const Shape& strides, int64_t channels) {
  std::vector<Shape> shapes;
  const auto add = [&](int64_t batch, const auto& side) {
    Shape& shape = shapes.emplace_back(Shape{batch, channels});
    for (int axis = 0; axis < strides.size(); ++axis) shape.push_back(round_up(side(axis), strides[axis]));
  };
  for (int along = 0; along < strides.size(); ++along) {
    for (int64_t k = 1; k <= kLengths + 1; ++k) {
      add(1 + k % 3, [&](int axis) {
        if (axis == along) return k <= kLengths ? k * strides[axis] : kLongestSide;
        return 32 + k % (5 + 2 * axis) * strides[axis];
      });
    }
  }
  for (int64_t side = 1; Shape::filled(strides.size(), side).product() <= kMostPixels; side *= 2)
    add(1, [&](int) { return side; });
  add(257, [](int) { return 64; });
  std::ranges::stable_sort(shapes, {}, [](const Shape& shape) { return shape.product(); });
  return shapes;
}

std::vector<double> numbers_of(const Options::Value& value) {
  if (const auto* list = std::get_if<std::vector<double>>(&value)) return *list;
  return std::holds_alternative<double>(value) ? std::vector{std::get<double>(value)} : std::vector<double>();
}

bool differ_in_numbers_alone(const Options& a, const Options& b) {
  return std::ranges::equal(a.values(), b.values(), [](const auto& x, const auto& y) {
    const bool is_text = std::holds_alternative<std::string>(x.second);
    return x.first == y.first &&
           (is_text ? x.second == y.second : numbers_of(x.second).size() == numbers_of(y.second).size());
  });
}

std::vector<std::byte> bytes_of(const Tensor& tensor) {
  std::vector<std::byte> bytes(tensor.numel() * size_of(tensor.dtype()));
  tensor.read_bytes(bytes);
  return bytes;
}

bool have_equal_values(const Tensor& a, const Tensor& b) {
  const bool is_one_tensor = &a.shape() == &b.shape();
  return is_one_tensor || (a.shape() == b.shape() && a.dtype() == b.dtype() && bytes_of(a) == bytes_of(b));
}

/// Empty if one graph can stand for both.
std::string difference(const Recording& a, const Recording& b) {
  const auto is_alike = [&](const Recording::Call& x, const Recording::Call& y) {
    const Recording::Value &from = a.values[x.result], &to = b.values[y.result];
    return x.name == y.name && x.op == y.op && x.inputs == y.inputs && x.result == y.result &&
           from.shape.size() == to.shape.size() && from.dtype == to.dtype &&
           differ_in_numbers_alone(x.options, y.options);
  };
  const auto [x, y] = std::ranges::mismatch(a.calls, b.calls, is_alike);
  if (x != a.calls.end() || y != b.calls.end() || a.output != b.output || a.values.size() != b.values.size()) {
    return fmt::format("it makes other calls{}; if that is to pad or crop, give the model a total_stride()",
                       x != a.calls.end()   ? fmt::format(", from '{}' on", x->name)
                       : y != b.calls.end() ? fmt::format(", from '{}' on", y->name)
                                            : "");
  }
  for (size_t i = 0; i < a.calls.size(); ++i) {
    if (a.calls[i].formula != b.calls[i].formula)
      return fmt::format("the op '{}' has another formula; pass what changes as an input", a.calls[i].name);
  }
  for (size_t i = 0; i < a.values.size(); ++i) {
    const Tensor& constant = a.values[i].constant;
    if (constant.defined() && !have_equal_values(constant, b.values[i].constant))
      return "it fills a tensor with other values; make that tensor with ops, such as arange";
  }
  return "";
}

/// `predict` runs one image at a time, so a model that mixes its samples would give something else for a batch.
void require_separate_samples(Model& model, Shape shape) {
  const NoGradScope no_grad;
  shape[0] = 1;
  const Tensor phases = arange(shape.product()).reshape(shape);
  const Tensor sample = sin(phases), alone = model.forward(sample);
  const Tensor in_batch = model.forward(cat({3 * cos(phases) + 2, sample})).slice(0, 1, 2);
  if (amax(abs(in_batch - alone)).item() > 1e-5 * amax(abs(alone)).item())
    fail<InputError>("its result for an image depends on the other images in the batch");
}

}  // namespace

Probes::Probes(const Request::Member& member) {
  const std::vector<Shape> shapes = probe_shapes(member.model->axis_strides(member.data.dims), member.data.in_channels);
  std::string failure;
  for (const Shape& shape : shapes) {
    Recording recording;
    try {
      recording = record_forward(*member.model, shape);
      Shape expected = shape;
      expected[1] = member.data.out_channels();
      TAPELINE_CHECK(!recording.refusal.empty() || recording.values.at(recording.output).shape == expected,
                     "its result is not {}", to_string(expected));
    } catch (const std::exception& error) {
      // Too small an image, say, which `predict` refuses too.
      failure = fmt::format("for an input of {}: {}", to_string(shape), error.what());
      continue;
    }
    if (!recording.refusal.empty()) throw InputError(recording.refusal);
    add(std::move(recording));
  }
  const bool takes_batches =
      std::ranges::any_of(recordings_, [](const Recording& r) { return r.values[0].shape[0] > 1; });
  if (3 * recordings_.size() < shapes.size() || !takes_batches)
    fail<InputError>("it must take any batch, and any size that is a multiple of its total_stride(), but fails {}",
                     failure);

  const auto small =
      std::ranges::find_if(recordings_, [](const Recording& r) { return r.values[0].shape.from(2).product() >= 64; });
  require_separate_samples(*member.model, (small == recordings_.end() ? first() : *small).values[0].shape);
}

void Probes::add(Recording recording) {
  if (const std::string how = recordings_.empty() ? "" : difference(first(), recording); !how.empty()) {
    fail<InputError>("one graph cannot serve inputs of {} and {}, since {}", to_string(first().values[0].shape),
                     to_string(recording.values[0].shape), how);
  }
  recordings_.push_back(std::move(recording));
}

std::vector<Series> Probes::shape(int value) const {
  std::vector<Series> axes(first().values[value].shape.size());
  for (const Recording& recording : recordings_) {
    for (int axis = 0; axis < axes.size(); ++axis) axes[axis].push_back(recording.values[value].shape[axis]);
  }
  return axes;
}

std::vector<Series> Probes::option(size_t call, const std::string& name) const {
  std::vector<Series> entries;
  for (const Recording& recording : recordings_) {
    const std::vector<double> numbers = numbers_of(recording.calls[call].options.values().at(name));
    entries.resize(numbers.size());
    for (size_t i = 0; i < numbers.size(); ++i) entries[i].push_back(numbers[i]);
  }
  return entries;
}

}  // namespace tapeline::exporting
