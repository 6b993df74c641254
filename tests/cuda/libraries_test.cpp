// No doubles: what the real libraries can confirm without a GPU.
#include "ops/conv/cudnn_cuda.h"
#include "tests/cuda/support.h"
#include "tests/train/project.h"

namespace tapeline {
namespace {

using testing::HasSubstr;

using WithoutGpu = Project;

TEST_F(WithoutGpu, CommandsSayWhatIsMissingAndDoNotFallBack) {
  const Strings no_gpu{"env", "CUDA_VISIBLE_DEVICES="};
  for (const Strings& words :
       {Strings{"train", "config.yaml", "device=cuda", "--out", "run"}, Strings{"selftest", "--device", "cuda"}}) {
    const Exit exit = command(words, no_gpu);
    EXPECT_EQ(exit.status, 2);
    EXPECT_THAT(exit.err, testing::AllOf(HasSubstr("cuda:0 is not available"), HasSubstr("driver")));
  }
  EXPECT_FALSE(fs::exists(root / "run"));
  EXPECT_EQ(command({"selftest", "--only", "2-D float16", "--only", "op relu"}).status, 0);
  EXPECT_EQ(command({"selftest", "--only", "no such check"}).status, 2);
}

ConvGeometry geometry_of(const Shape& input, const Shape& weight, const ConvOptions& options) {
  const Shape kernel(std::span(weight.begin(), weight.end() - 2));
  const Window window = Window::over("conv", input, kernel, options.stride, options.padding, options.dilation);
  Shape output = window.output_shape(input);
  output.back() = weight.back();
  return {input, weight, output, window, options.groups};
}

void expect_agreement(const ConvGeometry& geometry, DType dtype, bool channels_last) {
  const cuda::ConvDescriptors descriptors(geometry, dtype, channels_last, true);
  const int rank = std::max(geometry.input_shape.size(), 4);
  std::array<int, 5> sizes{};
  CUDNN(cudnnGetConvolutionNdForwardOutputDim)
  (descriptors.conv.get(), descriptors.input.get(), descriptors.weight.get(), rank, sizes.data());
  Shape expected = geometry.output_shape;
  if (expected.size() == 3) expected.insert(1, 1);
  expected.insert(1, expected.back());
  expected.erase(rank);
  EXPECT_EQ(Shape(std::vector<int64_t>(sizes.begin(), sizes.begin() + rank)), expected);

  // Our strides are those that cuDNN itself derives for the format.
  const auto strides_of = [&] {
    std::array<int, 5> dims{}, strides{};
    cudnnDataType_t type{};
    int found_rank = 0;
    CUDNN(cudnnGetTensorNdDescriptor)(descriptors.output.get(), rank, &type, &found_rank, dims.data(), strides.data());
    return std::tuple(dims, strides, type);
  };
  const auto ours = strides_of();
  CUDNN(cudnnSetTensorNdDescriptorEx)
  (descriptors.output.get(), channels_last ? CUDNN_TENSOR_NHWC : CUDNN_TENSOR_NCHW, std::get<2>(ours), rank,
   sizes.data());
  EXPECT_EQ(ours, strides_of());
  size_t bytes = 0;
  CUDNN(cudnnGetFilterSizeInBytes)(descriptors.weight.get(), &bytes);
  EXPECT_EQ(bytes, geometry.weight_shape.product() * size_of(dtype));
}

TEST(RealCudnn, AcceptsOurDescriptorsAndAgreesOnShapes) {
  skip_without(cuda::cudnn);
  const std::array geometries{
      geometry_of({8, 128, 128, 1}, {3, 3, 1, 16}, {.padding = {1}}),
      geometry_of({2, 33, 20, 48}, {1, 1, 48, 3}, {}),
      geometry_of({2, 17, 23, 6}, {3, 2, 2, 9}, {.stride = {2, 3}, .padding = {2, 0}, .dilation = {2, 1}, .groups = 3}),
      geometry_of({2, 32, 48, 32, 16}, {3, 3, 3, 16, 32}, {.padding = {1}}),
      geometry_of({1, 9, 8, 7, 4}, {2, 3, 1, 4, 5}, {.stride = {2, 1, 3}, .padding = {0, 1, 2}}),
      geometry_of({3, 50, 4}, {5, 4, 7}, {.stride = {2}, .padding = {3}, .dilation = {3}})};
  for (const ConvGeometry& geometry : geometries) {
    SCOPED_TRACE(to_string(geometry.input_shape));
    for (const DType dtype : {DType::Float16, DType::BFloat16, DType::Float32, DType::Float64}) {
      for (const bool channels_last : {true, false}) expect_agreement(geometry, dtype, channels_last);
    }
  }
  const ConvGeometry vast = geometry_of({4, 256, 256, 256, 32}, {1, 1, 1, 32, 2}, {});
  EXPECT_THAT([&] { cuda::ConvDescriptors(vast, DType::Float16, true, true); },
              testing::ThrowsMessage<InputError>(HasSubstr("micro_batch_size")));
}

}  // namespace
}  // namespace tapeline
