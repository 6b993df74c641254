// Short runs from files to fingerprints, which every machine, compiler and thread count has to repeat.
// If a change is meant to move them, raise numerics_version(), and enter the new values here with that version.

#include <fmt/core.h>
#include <tapeline/execution.h>
#include <tapeline/image.h>
#include <tapeline/op.h>
#include <tapeline/ops.h>
#include <tapeline/random.h>
#include <tapeline/trainer.h>
#include <unistd.h>

namespace {

using namespace tapeline;
namespace fs = std::filesystem;

constexpr int kGoldenNumericsVersion = 2;

struct GoldenRun {
  int dims;
  std::vector<std::string> settings;
  const char* fingerprint;
};

// Between them they reach Winograd's and the direct kernel, every norm and every elementary function.
const GoldenRun kRuns[] = {
    {2, {"model.channels=[8,96]", "data.patch=[10,12]", "model.upsample=transposed"}, "e39d9f5b68707115"},
    {2,
     {"precision.dtype=float16", "model.activation=silu", "model.norm=group", "model.upsample=cubic"},
     "e2b813bc5eb516cd"},
    {2,
     {"precision.dtype=bfloat16", "model.activation=gelu", "model.attention_gates=true", "loss={focal: 1}"},
     "a0f6b0c1aece149e"},
    {3, {"model.norm=instance", "model.block=residual", "model.downsample=avg_pool"}, "4c81284437bc420f"},
    {3, {"precision.dtype=float16", "model.activation=tanh", "model.upsample=nearest"}, "77af9b09c1dbef64"},
    {3,
     {"precision.dtype=bfloat16", "optimizer={type: sgd, lr: 0.1, momentum: 0.9}", "schedule.type=poly"},
     "23dcdadab254efb8"},
    {3,
     {"model={downsample: conv, upsample: transposed, norm: instance, strides: [[1, 2, 2]], kernels: [[1, 3, 3], 3]}"},
     "5fceee314432ca3f"},
    {2,
     {"model={downsample: conv, block: residual, kernels: [1, 7]}", "data.patch=[9,11]",
      "optimizer.groups=[{match: 'encoder.0.*', frozen: true}, {match: 'head.*', lr_scale: 3}]"},
     "f98a90dfeaaf9e95"},
};

constexpr const char* kConfig = R"(
seed: 11
precision: {{grad_scaler: {{init_scale: 256, growth_interval: 2}}}}
model: {{dims: {0}, channels: [8, 12], dropout: 0.1}}
data:
  train: {{images: images{0}, targets: masks{0}}}
  val: 0
  normalize: zscore
  patch: {1}
  augment: {{flip: true, rotate: 20, scale: 0.1, elastic: 1, gamma: 0.2, noise: 0.1}}
schedule: {{type: cosine}}
train: {{steps: 2, batch_size: 2, micro_batch_size: 1, clip_grad_norm: 1, ema_decay: 0.9}}
)";

/// The gradient of a weight, for an image [N, ..., C] that a convolution keeps at its size.
Tensor weight_gradient(const Shape& image, int64_t outputs, const Shape& window, int64_t groups = 1) {
  Shape filters{outputs, image.back() / groups}, padding, result = image;
  for (const int64_t size : window) {
    filters.push_back(size);
    padding.push_back(size / 2);
  }
  result.back() = outputs;
  const Tensor x = rand(image).movedim(-1, 1), gradient = rand(result).movedim(-1, 1);
  return find_op("conv_backward").call({gradient, x, zeros(filters)}, {{"padding", padding}, {"groups", groups}})[1];
}

Tensor product(const Shape& left, const Shape& right) {
  const Tensor a = rand(left);
  return matmul(a, rand(right));
}

struct GoldenSum {
  Tensor (*compute)();
  const char* fingerprint;
};

// The runs are too small to cut a sum into many parts. These lie on both sides of each constant of
// docs/order-of-sums.md.
const GoldenSum kSums[] = {
    {[] {
       return sum(rand({1300, 3, 5}), {0});
     },
     "84bac3f49b163f6e"},
    {[] {
       return sum(rand({7, 1793}), {1});
     },
     "886e835d0bd3d268"},
    {[] {
       return product({2, 5, 1300}, {2, 1300, 6});
     },
     "df36e161bcdecc2e"},
    {[] {
       return weight_gradient({2, 25, 27, 7}, 8, {3, 3});
     },
     "7385bbf8b221ccac"},
    {[] {
       return weight_gradient({2, 25, 27, 8}, 7, {3, 3});
     },
     "a9a1244e5befee44"},
    {[] {
       return weight_gradient({2, 25, 27, 9}, 9, {5, 5}, 9);
     },
     "b4530838cd573aac"},
    // Boxes of 64 tiles: 32 columns stay whole and 33 do not, and planes are numbered otherwise in a volume.
    {[] {
       return weight_gradient({3, 17, 128, 8}, 8, {3, 3});
     },
     "b1f5ca1f320d6a81"},
    {[] {
       return weight_gradient({3, 17, 129, 8}, 8, {3, 3});
     },
     "e87010f614809d6d"},
    {[] {
       return weight_gradient({1, 3, 50, 20, 8}, 8, {3, 3, 3});
     },
     "23b4263851d423cc"},
    // Filters just below and at 32,768, and boxes of 256 tiles against 257. Thin images keep these cheap.
    {[] {
       return weight_gradient({65, 1, 1, 1, 104}, 105, {3, 3, 3});
     },
     "305b19f624b6d92e"},
    {[] {
       return weight_gradient({65, 1, 1, 128}, 256, {3, 3});
     },
     "131c9b2952d12497"},
    {[] {
       return weight_gradient({256, 1, 1, 1, 105}, 105, {3, 3, 3});
     },
     "27e169dd012b8140"},
    {[] {
       return weight_gradient({257, 1, 1, 1, 105}, 105, {3, 3, 3});
     },
     "4a44394ee4ea6b28"},
};

int count_mismatched_sums() {
  int mismatches = 0;
  for (const GoldenSum& golden : kSums) {
    manual_seed(5);
    const std::string found = Fingerprint({golden.compute()}).read();
    if (found == golden.fingerprint) continue;
    fmt::print("sum {} gave {}, not {}\n", &golden - kSums, found, golden.fingerprint);
    ++mismatches;
  }
  fmt::print("{} on {} threads: {} of {} sums differ\n", instruction_set(), thread_count(), mismatches,
             std::size(kSums));
  return mismatches;
}

void write_data(const fs::path& folder, const Shape& size) {
  RandomStream random(3, "golden", size.size());
  for (int index = 0; index < 3; ++index) {
    Image image{size};
    Image mask{size};
    for (int64_t pixel = 0; pixel < size.product(); ++pixel) {
      const int64_t label = random.below(3);
      mask.values.push_back(static_cast<float>(label));
      image.values.push_back(static_cast<float>(60 * label + random.below(100)));
    }
    for (const auto& [kind, content] : {std::pair("images", image), std::pair("masks", mask)}) {
      const fs::path kind_folder = folder / fmt::format("{}{}", kind, size.size());
      fs::create_directories(kind_folder);
      write_image(kind_folder / fmt::format("{}.{}", index, size.size() == 2 ? "png" : "tif"), content);
    }
  }
}

int count_mismatches(const fs::path& folder) {
  int mismatches = 0;
  for (const GoldenRun& run : kRuns) {
    const std::string text = fmt::format(kConfig, run.dims, run.dims == 2 ? "[18, 22]" : "[4, 10, 6]");
    fs::remove_all(folder / "run");
    const std::string found =
        train(parse_config(text, folder / "config.yaml", run.settings), {folder / "run"}).fingerprint;
    if (found == run.fingerprint) continue;
    fmt::print("run {} gave {}, not {}\n", &run - kRuns, found, run.fingerprint);
    ++mismatches;
  }
  fmt::print("{} on {} threads: {} of {} runs differ\n", instruction_set(), thread_count(), mismatches,
             std::size(kRuns));
  return mismatches;
}

}  // namespace

int main(int argc, char** argv) try {
  const bool once = argc > 1 && std::string_view(argv[1]) == "--once";
  const fs::path folder = fs::temp_directory_path() / fmt::format("tapeline-golden-{}", getpid());
  write_data(folder, {25, 31});
  write_data(folder, {7, 12, 9});
  int mismatches = numerics_version() == kGoldenNumericsVersion ? 0 : 1;
  for (const std::string& name : instruction_sets()) {
    set_instruction_set(name);
    for (const int threads : once ? std::vector{2} : std::vector{1, 2, 5}) {
      set_thread_count(threads);
      mismatches += count_mismatches(folder);
    }
    mismatches += count_mismatched_sums();
  }
  fs::remove_all(folder);
  return mismatches == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
