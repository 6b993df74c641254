#include <tapeline/check.h>

#include <tapeline/kernels.h>
#include <bit>
#include <cmath>

#include "framework/cpu/stream.h"

namespace tapeline::cpu {
namespace {

constexpr int64_t kLinesAtOnce = 256;
constexpr int64_t kGatheredAtOnce = 2048;

int64_t checked(double index, int64_t length) {
  TAPELINE_CHECK(index >= 0 && index < static_cast<double>(length), "the index {} is outside a dimension of size {}",
                 index, length);
  return static_cast<int64_t>(index);
}

/// Calls `task(block, first, count)` on all threads for runs of lines that lie side by side. `block` counts the
/// dimensions before the axis, and `first` those after it.
void for_line_runs(const Axis& axis, const Shape& shape, const std::function<void(int64_t, int64_t, int64_t)>& task) {
  const int64_t step = axis.step(shape), runs = divide_up(step, kLinesAtOnce);
  const int64_t grain = divide_up(kStreamGrain, shape[axis.dim] * std::min(step, kLinesAtOnce));
  parallel_ranges(axis.lines(shape) / step * runs, grain, [&](int64_t begin, int64_t end) {
    for (int64_t run = begin; run < end; ++run) {
      const int64_t first = run % runs * kLinesAtOnce;
      task(run / runs, first, std::min(kLinesAtOnce, step - first));
    }
  });
}

template <class T>
void gather_as(const StreamCall& call) {
  const auto& axis = call.attributes.as<Axis>();
  const Shape& shape = call.outputs[0].shape();
  const int64_t step = axis.step(shape), length = call.inputs[0].shape()[axis.dim], count = shape[axis.dim];
  const WholeInput<T> x(call, 0);
  parallel_ranges(shape.product(), kStreamGrain, [&](int64_t begin, int64_t end) {
    Reader<T> reader(call, 1);
    Writer<T> writer(call, 0);
    const Scratch<T> spare_index(kGatheredAtOnce), spare_result(kGatheredAtOnce);
    // The result is [blocks, count, step], and x is [blocks, length, step].
    int64_t line = begin % step, row = begin / step % count;
    const T* block = x.data() + begin / step / count * length * step;
    for (; begin < end; begin += kGatheredAtOnce) {
      const int64_t size = std::min(kGatheredAtOnce, end - begin);
      const T* index = reader.view(begin, size, spare_index.data());
      T* result = writer.place(begin, spare_result.data());
      for (int64_t i = 0; i < size; ++i) {
        result[i] = block[checked(index[i], length) * step + line];
        if (++line < step) continue;
        line = 0;
        if (++row < count) continue;
        row = 0;
        block += length * step;
      }
      writer.write(begin, size, result);
    }
  });
}

template <class T>
void scatter_add_as(const StreamCall& call) {
  const auto& axis = call.attributes.as<Axis>();
  const Shape& shape = call.inputs[0].shape();
  const int64_t step = axis.step(shape), length = call.outputs[0].shape()[axis.dim], count = shape[axis.dim];
  const WholeInput<T> index(call, 0), source(call, 1);
  const WholeOutput<T> result(call, 0);
  for_line_runs(axis, shape, [&](int64_t block, int64_t first, int64_t lines) {
    T* sums = result.data() + block * length * step + first;
    for (int64_t i = 0; i < length; ++i) std::fill_n(sums + i * step, lines, T(0));
    for (int64_t j = 0, at = block * count * step + first; j < count; ++j, at += step) {
      for (int64_t line = 0; line < lines; ++line) {
        T& sum = sums[checked(index.data()[at + line], length) * step + line];
        sum = axis.keeps_largest ? std::max(sum, source.data()[at + line]) : sum + source.data()[at + line];
      }
    }
  });
  result.commit();
}

template <class T>
void cumsum_as(const StreamCall& call) {
  const auto& axis = call.attributes.as<Axis>();
  const Shape& shape = call.inputs[0].shape();
  const int64_t step = axis.step(shape), length = shape[axis.dim];
  const WholeInput<T> x(call, 0);
  const WholeOutput<T> result(call, 0);
  for_line_runs(axis, shape, [&](int64_t block, int64_t first, int64_t lines) {
    std::array<double, kLinesAtOnce> totals;
    std::fill_n(totals.begin(), lines, 0);
    for (int64_t j = 0, at = block * length * step + first; j < length; ++j, at += step) {
      for (int64_t line = 0; line < lines; ++line)
        result.data()[at + line] = static_cast<T>(totals[line] += x.data()[at + line]);
    }
  });
  result.commit();
}

template <class T>
void check_labels_as(const StreamCall& call) {
  const auto& range = call.attributes.as<LabelRange>();
  const auto classes = static_cast<T>(range.classes), ignored = static_cast<T>(range.ignored);
  const auto is_wrong = [&](T label) {
    return label != ignored && !(label >= 0 && label < classes && label == static_cast<T>(static_cast<int64_t>(label)));
  };
  const int64_t count = call.inputs[0].shape().product();
  // The first of each part, so that the message does not depend on the threads.
  std::vector<std::optional<T>> wrong(divide_up(count, kStreamGrain));
  parallel_ranges(count, kStreamGrain, [&](int64_t begin, int64_t end) {
    const Scratch<T> spare(end - begin);
    const std::span labels(Reader<T>(call, 0).view(begin, end - begin, spare.data()), end - begin);
    if (const auto label = std::ranges::find_if(labels, is_wrong); label != labels.end())
      wrong[begin / kStreamGrain] = *label;
  });
  for (const std::optional<T>& label : wrong) {
    if (label) {
      fail<InputError>("the label {} is no class: the classes are 0 to {}, and {} is ignored", *label,
                       range.classes - 1, range.ignored);
    }
  }
  Writer<T>(call, 0).write(0, 1, &classes);
}

/// A whole number that is in the order of the values, with NaN last and both zeros alike.
uint64_t sort_key(double value) {
  const auto bits = std::bit_cast<uint64_t>(value + 0.0);
  return std::isnan(value) ? UINT64_MAX : value < 0 ? ~bits : bits | uint64_t{1} << 63;
}

template <class T>
void argsort_as(const StreamCall& call) {
  const uint64_t reversal = call.attributes.as<SortOrder>().descending ? UINT64_MAX : 0;
  const int64_t length = call.inputs[0].shape()[1], kept = call.outputs[0].shape()[1];
  parallel_ranges(call.inputs[0].shape()[0], divide_up(kStreamGrain / 16, length), [&](int64_t begin, int64_t end) {
    Reader<T> reader(call, 0);
    Writer<T> writer(call, 0);
    const Scratch<T> numbers(length);
    std::vector<std::pair<uint64_t, int64_t>> order(length);
    for (int64_t row = begin; row < end; ++row) {
      const T* values = reader.view(row * length, length, numbers.data());
      for (int64_t i = 0; i < length; ++i) order[i] = {sort_key(values[i]) ^ reversal, i};
      std::nth_element(order.begin(), order.begin() + kept, order.end());
      std::sort(order.begin(), order.begin() + kept);
      for (int64_t i = 0; i < kept; ++i) numbers[i] = static_cast<T>(order[i].second);
      writer.write(row * kept, kept, numbers.data());
    }
  });
}

void argsort(const StreamCall& call) { (call.wide() ? argsort_as<double> : argsort_as<float>)(call); }
void gather(const StreamCall& call) { (call.wide() ? gather_as<double> : gather_as<float>)(call); }
void scatter_add(const StreamCall& call) { (call.wide() ? scatter_add_as<double> : scatter_add_as<float>)(call); }
void cumsum(const StreamCall& call) { (call.wide() ? cumsum_as<double> : cumsum_as<float>)(call); }

void label_check(const StreamCall& call) { (call.wide() ? check_labels_as<double> : check_labels_as<float>)(call); }

[[maybe_unused]] const auto& kArgsort = kernels<StreamKernel>().add("argsort", argsort);
[[maybe_unused]] const auto& kGatherEntry = kernels<StreamKernel>().add("gather", gather);
[[maybe_unused]] const auto& kScatterAddEntry = kernels<StreamKernel>().add("scatter_add", scatter_add);
[[maybe_unused]] const auto& kCumsumEntry = kernels<StreamKernel>().add("cumsum", cumsum);
[[maybe_unused]] const auto& kLabelCheckEntry = kernels<StreamKernel>().add("label check", label_check);

}  // namespace
}  // namespace tapeline::cpu
