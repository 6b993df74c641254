// Waves, as a Runtime meets them.

#include <cstring>

#include "framework/cpu/scratch.h"
#include "framework/cpu/stream.h"
#include "tests/framework/support.h"

namespace tapeline {
namespace {

/// The size of each wave that has run as one.
std::vector<size_t> wave_sizes;

/// Runs each wave backwards, so that a dependency within it shows.
class BackwardRuntime : public Runtime {
 public:
  static Device device() {
    if (!device_types().has("backward")) {
      device_types().add("backward", {[] {
                                        return DeviceStatus{"backward", 1};
                                      },
                                      [](int) { return planned_backend(std::make_unique<BackwardRuntime>()); }});
    }
    return {"backward"};
  }

  void* allocate(int64_t bytes) override { return cpu::allocate_aligned(bytes); }
  void release(void* memory) override { std::free(memory); }
  void upload(void* to, std::span<const std::byte> from) override { std::memcpy(to, from.data(), from.size()); }
  void download(std::span<std::byte> to, const void* from) override { std::memcpy(to.data(), from, to.size()); }
  void fill(void* to, int64_t bytes, std::byte value) override {
    std::fill_n(static_cast<std::byte*>(to), bytes, value);
  }
  bool streams(const Op& /*op*/) const override { return false; }
  std::unique_ptr<Launcher> prepare(const FusedStep& step) override { return cpu::prepare_program(step.program); }
  std::unique_ptr<WaveLauncher> prepare_wave(const Wave& /*wave*/) override { return std::make_unique<Backwards>(); }

 private:
  struct Backwards : WaveLauncher {
    void run(std::span<const Bindings> bindings, const std::function<void(int64_t)>& launch) override {
      wave_sizes.push_back(bindings.size());
      for (int64_t step = std::ssize(bindings); step-- > 0;) launch(step);
    }
  };
};

class Waves : public EngineTest {
 protected:
  Waves() {
    wave_sizes.clear();
    set_poison_arena(true);
  }

  static Tensor filled(int64_t count, float value) {
    return Tensor::from(std::vector<float>(count, value), {count}, BackwardRuntime::device());
  }
};

TEST_F(Waves, GatherIndependentStepsAndKeepTheOrderOfTheOthers) {
  const std::vector<Tensor> weights{filled(3000, 1), filled(4000, 2), filled(5000, 3)};
  std::vector<Tensor> before, after;
  for (const Tensor& weight : weights) {
    before.push_back(sum(weight.slice(0, 0, weight.numel() / 2)));
    weight.copy_(weight * 2);
    after.push_back(sum(weight.slice(0, 0, weight.numel() / 4)));
  }
  evaluate();
  EXPECT_EQ(wave_sizes, (std::vector<size_t>{3, 3, 3}));
  EXPECT_EQ(values(stack(before)), (Values{1500, 4000, 7500}));
  EXPECT_EQ(values(stack(after)), (Values{1500, 4000, 7500}));
}

TEST_F(Waves, OrderWritesOnlyWhereTheyMeet) {
  const Tensor row = filled(12000, 0);
  row.slice(0, 0, 3000).fill_(1);
  row.slice(0, 3000, 7000).fill_(2);
  row.slice(0, 6000, 12000).fill_(3);
  evaluate();
  EXPECT_EQ(wave_sizes, (std::vector<size_t>{2}));
  EXPECT_EQ(sum(row).item(), 3000 + 2 * 3000 + 3 * 6000);
}

TEST_F(Waves, AddNoMemory) {
  constexpr int64_t kCount = 1 << 19;
  const std::vector<Tensor> inputs{filled(kCount, 1), filled(kCount + 2, 1), filled(kCount + 4, 1)};
  Trace trace(Trace::Mode::PlanOnly);
  std::vector<Tensor> sums;
  for (const Tensor& input : inputs) sums.push_back(sum(cat({input, input.slice(0, 0, kCount / 2)})));
  const int64_t one_cat = 6 * kCount, arena = trace.report().arena_bytes;
  EXPECT_TRUE(arena >= one_cat && arena < 2 * one_cat) << arena;
}

}  // namespace
}  // namespace tapeline
