#include "tests/train/project.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <tapeline/random.h>
#include <tapeline/run_folder.h>
#include <unistd.h>

#include "train/run/open_files.h"

namespace tapeline {
namespace {

constexpr const char* kConfig = R"(
model: {channels: [4, 8]}
data:
  train: {images: images, targets: masks}
  val: 0.25
  patch: [16, 16]
optimizer: {type: adamw, lr: 0.02}
train: {steps: 6, batch_size: 4}
)";

}  // namespace

Strings operator+(Strings first, const Strings& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::pair<Image, Image> make_ball(const Shape& size, int index) {
  RandomStream random(0, "ball", index);
  std::vector<double> centre;
  for (const int64_t side : size) centre.push_back(random.uniform(0.3, 0.7) * static_cast<double>(side));
  Image image{size}, mask{size};
  for (int64_t pixel = 0; pixel < size.product(); ++pixel) {
    double distance = 0;
    for (int axis = 0; axis < size.size(); ++axis) {
      const int64_t position = pixel / size.from(axis + 1).product() % size[axis];
      const double offset = (static_cast<double>(position) - centre[axis]) / static_cast<double>(size[axis]);
      distance += offset * offset;
    }
    mask.values.push_back(distance < 0.09 ? 255 : 0);
    image.values.push_back(static_cast<float>((distance < 0.09 ? 120 : 50) + random.below(80)));
  }
  return {image, mask};
}

DataSpec segmentation_spec(int64_t classes) {
  DataSpec spec;
  for (int64_t value = 0; value < classes; ++value) spec.classes.classes.push_back({value});
  return spec;
}

std::vector<StepRecord> logged_steps(const fs::path& run) {
  std::vector<StepRecord> steps;
  MetricsReader reader(run / "metrics.jsonl");
  while (const auto step = reader.next_step()) steps.push_back(*step);
  return steps;
}

Strings fingerprints(const fs::path& run) {
  Strings result;
  for (const StepRecord& step : logged_steps(run)) result.push_back(step.fingerprint);
  return result;
}

Project::Project() {
  replace_file(root / "config.yaml", kConfig);
  write_data(std::vector<Shape>(8, {24, 28}));
}

void Project::write_data(const std::vector<Shape>& sizes, const std::function<void(Image&, Image&)>& edit) const {
  for (const char* folder : {"images", "masks"}) {
    fs::remove_all(root / folder);
    create_folder(root / folder);
  }
  for (int index = 0; index < std::ssize(sizes); ++index) {
    auto [image, target] = make_ball(sizes[index], index);
    if (edit) edit(image, target);
    const std::string name = std::to_string(index) + (sizes[index].size() == 3 ? ".nii" : ".png");
    write_image(root / "images" / name, image);
    write_image(root / "masks" / name, target);
  }
}

TrainResult Project::run(const std::string& name, const Strings& overrides, TrainOptions options) {
  options.out = root / name;
  return train(config(overrides), options, recorder);
}

Exit Project::command(const Strings& arguments, const Strings& prefix,
                      const std::function<void(int)>& meanwhile) const {
  Strings words = prefix + Strings{TAPELINE_COMMAND} + arguments;
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addchdir_np(&actions, root.c_str());
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "stdout", O_WRONLY | O_CREAT | O_TRUNC, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "stderr", O_WRONLY | O_CREAT | O_TRUNC, 0600);
  pid_t process = 0;
  const int error = posix_spawnp(&process, pointers[0], &actions, nullptr, pointers.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw SystemError("cannot start " + words[0]);
  if (meanwhile) meanwhile(process);
  int status = 0;
  ::waitpid(process, &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), read_file(root / "stdout"),
          read_file(root / "stderr")};
}

}  // namespace tapeline
