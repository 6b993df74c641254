#include "train/distributed/accumulator.h"

#include <tapeline/execution.h>

#include <numeric>

#include "framework/base/check.h"
#include "framework/tensor/tensor_state.h"

namespace tapeline {
namespace {

/// A view of `tensor` whose row-major order is the order in which `model` lies in memory, so that nothing is transposed
/// on the way to another process and back.
Tensor in_memory_order(const Tensor& tensor, const Tensor& model) {
  Shape order = Shape::filled(model.dim(), 0);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t a, int64_t b) { return model.strides()[a] > model.strides()[b]; });
  return tensor.permute(order);
}

/// The passes so far, in a size that does not grow with their number.
class Total {
 public:
  void add(const PassResult& pass) {
    result_.loss = result_.loss.defined() ? result_.loss + pass.loss : pass.loss;
    for (const auto& [running, observed, momentum] : pass.statistics) {
      const auto [place, is_new] = places_.try_emplace(&TensorState::of(running), result_.statistics.size());
      if (is_new) result_.statistics.push_back({running, running, 1});
      Tensor& moved = result_.statistics[place->second].observed;
      moved = lerp(moved, observed, momentum);
    }
  }
  const PassResult& result() const { return result_; }

 private:
  PassResult result_;
  std::map<const TensorState*, size_t> places_;
};

std::vector<float> pack(const PassResult& result) {
  std::vector<Tensor> pieces = {result.loss.reshape({1})};
  for (const StatisticUpdate& update : result.statistics) pieces.push_back(update.observed.reshape({-1}));
  return cat(pieces).to_vector();
}

/// `like` is any pass of the same model.
PassResult unpack(const Tensor& packed, PassResult like) {
  like.loss = packed.select(0, 0);
  int64_t offset = 1;
  for (StatisticUpdate& update : like.statistics) {
    const int64_t count = update.observed.numel();
    update.observed = packed.slice(0, offset, offset + count).reshape(update.observed.shape());
    offset += count;
  }
  return like;
}

}  // namespace

Accumulator::Accumulator(std::vector<Tensor> parameters, int64_t micro_batches, const ProcessGroup& group)
    : parameters_(std::move(parameters)), micro_batches_(micro_batches), group_(&group), offsets_{0} {
  if (micro_batches == 1) return;
  for (const Tensor& parameter : parameters_) {
    sums_.push_back(zeros_like(parameter.detach()));
    offsets_.push_back(offsets_.back() + parameter.numel());
  }
  if (group.size() == 1) return;
  flat_.resize((offsets_.back() + group.size() - 1) / group.size() * group.size());
  received_.resize(flat_.size());
}

PassResult Accumulator::run(const std::function<PassResult()>& pass) {
  if (micro_batches_ == 1) return pass();
  return group_->size() == 1 ? run_alone(pass) : run_shared(pass);
}

PassResult Accumulator::run_alone(const std::function<PassResult()>& pass) {
  Total total;
  std::vector<bool> used(parameters_.size());
  for (int64_t micro_batch = 0; micro_batch < micro_batches_; ++micro_batch) {
    if (micro_batch > 0) evaluate();  // So that memory does not grow with their number.
    total.add(pass());
    for (size_t index = 0; index < parameters_.size(); ++index) {
      const Tensor gradient = parameters_[index].grad();
      if (!gradient.defined()) continue;
      sums_[index].copy_(used[index] ? sums_[index] + gradient : gradient);
      used[index] = true;
      parameters_[index].set_grad({});
    }
  }
  for (size_t index = 0; index < parameters_.size(); ++index) {
    if (used[index]) parameters_[index].set_grad(sums_[index]);
  }
  return total.result();
}

std::span<std::byte> Accumulator::bytes_of(size_t parameter) {
  return std::as_writable_bytes(std::span(flat_).subspan(offsets_[parameter], parameters_[parameter].numel()));
}

std::vector<size_t> Accumulator::send_gradients() {
  std::vector<size_t> used;
  for (size_t index = 0; index < parameters_.size(); ++index) {
    const Tensor gradient = parameters_[index].grad();
    if (!gradient.defined()) continue;
    TAPELINE_CHECK(gradient.dtype() == DType::Float32, "several processes need float32 parameters, not {}",
                   to_string(gradient.dtype()));
    in_memory_order(gradient, sums_[index]).read_bytes(bytes_of(index));
    parameters_[index].set_grad({});
    used.push_back(index);
  }
  return used;
}

void Accumulator::gather_gradients(const Tensor& own_shard, const std::vector<size_t>& used) {
  const auto own = std::as_writable_bytes(std::span(received_).first(own_shard.numel()));
  own_shard.read_bytes(own);
  group_->transport().all_gather(own, std::as_writable_bytes(std::span(flat_)));
  for (const size_t index : used) {
    const Tensor view = in_memory_order(sums_[index], sums_[index]);
    view.copy_(Tensor::from_bytes(bytes_of(index), view.shape(), DType::Float32, view.device()));
    parameters_[index].set_grad(sums_[index]);
  }
}

// MPI only moves the data, since its reductions choose their own order. Each process adds up one shard of the
// gradients.
PassResult Accumulator::run_shared(const std::function<PassResult()>& pass) {
  Transport& transport = group_->transport();
  const int64_t processes = group_->size();
  Total total;
  PassResult own;
  std::vector<float> packed;
  std::vector<size_t> used;
  Tensor shard;
  for (int64_t first = 0; first < micro_batches_; first += processes) {
    const int64_t active = std::min(processes, micro_batches_ - first);
    // In a last round without work for it, a process sends its previous values again, and nobody reads them.
    if (group_->rank() < active) {
      own = pass();
      packed = pack(own);
      used = send_gradients();
    }
    transport.all_to_all(std::as_bytes(std::span(flat_)), std::as_writable_bytes(std::span(received_)));
    std::vector<float> all_packed(packed.size() * processes);
    transport.all_gather(std::as_bytes(std::span(packed)), std::as_writable_bytes(std::span(all_packed)));

    const Tensor shards = Tensor::from(received_, {processes, std::ssize(received_) / processes});
    const Tensor results = Tensor::from(all_packed, {processes, std::ssize(packed)}, own.loss.device());
    for (int64_t rank = 0; rank < active; ++rank) {
      shard = shard.defined() ? shard + shards.select(0, rank) : shards.select(0, rank);
      total.add(unpack(results.select(0, rank), own));
    }
    evaluate();
  }
  gather_gradients(shard, used);
  return total.result();
}

}  // namespace tapeline
