#pragma once

#include <tapeline/tensor.h>

#include <optional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

/// Names, arguments and values follow PyTorch.
namespace tapeline {

// Pointwise ops broadcast, and keep their inputs' memory format. For `out`, see Op::operator().

Tensor add(const Operand& a, const Operand& b, const Tensor& out = {});
Tensor sub(const Operand& a, const Operand& b, const Tensor& out = {});
Tensor mul(const Operand& a, const Operand& b, const Tensor& out = {});
Tensor div(const Operand& a, const Operand& b, const Tensor& out = {});
Tensor pow(const Operand& base, const Operand& exponent, const Tensor& out = {});
Tensor minimum(const Operand& a, const Operand& b, const Tensor& out = {});
Tensor maximum(const Operand& a, const Operand& b, const Tensor& out = {});
Tensor clamp(const Tensor& x, const Operand& low, const Operand& high, const Tensor& out = {});
Tensor lerp(const Operand& start, const Operand& end, const Operand& weight, const Tensor& out = {});
Tensor where(const Tensor& condition, const Operand& if_true, const Operand& if_false, const Tensor& out = {});

Tensor neg(const Tensor& x, const Tensor& out = {});
Tensor abs(const Tensor& x, const Tensor& out = {});
Tensor floor(const Tensor& x, const Tensor& out = {});
Tensor ceil(const Tensor& x, const Tensor& out = {});
Tensor trunc(const Tensor& x, const Tensor& out = {});
/// Halves go to the even neighbour.
Tensor round(const Tensor& x, const Tensor& out = {});
Tensor sign(const Tensor& x, const Tensor& out = {});
Tensor square(const Tensor& x, const Tensor& out = {});
Tensor sqrt(const Tensor& x, const Tensor& out = {});
Tensor rsqrt(const Tensor& x, const Tensor& out = {});
Tensor exp(const Tensor& x, const Tensor& out = {});
Tensor log(const Tensor& x, const Tensor& out = {});
Tensor expm1(const Tensor& x, const Tensor& out = {});
Tensor log1p(const Tensor& x, const Tensor& out = {});
Tensor erf(const Tensor& x, const Tensor& out = {});
Tensor sin(const Tensor& x, const Tensor& out = {});
Tensor cos(const Tensor& x, const Tensor& out = {});

Tensor eq(const Operand& a, const Operand& b, const Tensor& out = {});
Tensor ne(const Operand& a, const Operand& b, const Tensor& out = {});
Tensor lt(const Operand& a, const Operand& b, const Tensor& out = {});
Tensor le(const Operand& a, const Operand& b, const Tensor& out = {});
Tensor gt(const Operand& a, const Operand& b, const Tensor& out = {});
Tensor ge(const Operand& a, const Operand& b, const Tensor& out = {});
Tensor isfinite(const Tensor& x, const Tensor& out = {});
Tensor logical_and(const Tensor& a, const Tensor& b, const Tensor& out = {});
Tensor logical_or(const Tensor& a, const Tensor& b, const Tensor& out = {});
Tensor logical_not(const Tensor& x, const Tensor& out = {});

Tensor relu(const Tensor& x, const Tensor& out = {});
Tensor leaky_relu(const Tensor& x, double negative_slope = 0.01, const Tensor& out = {});
Tensor sigmoid(const Tensor& x, const Tensor& out = {});
Tensor tanh(const Tensor& x, const Tensor& out = {});
Tensor silu(const Tensor& x, const Tensor& out = {});
Tensor gelu(const Tensor& x, const Tensor& out = {});
/// The op `gelu` with `approximate` set to "tanh".
Tensor gelu_tanh(const Tensor& x, const Tensor& out = {});
Tensor elu(const Tensor& x, double alpha = 1, const Tensor& out = {});
Tensor celu(const Tensor& x, double alpha = 1, const Tensor& out = {});
Tensor selu(const Tensor& x, const Tensor& out = {});
Tensor softplus(const Tensor& x, double beta = 1, double threshold = 20, const Tensor& out = {});
Tensor mish(const Tensor& x, const Tensor& out = {});
Tensor logsigmoid(const Tensor& x, const Tensor& out = {});
Tensor hardtanh(const Tensor& x, double min_val = -1, double max_val = 1, const Tensor& out = {});
Tensor relu6(const Tensor& x, const Tensor& out = {});
Tensor hardsigmoid(const Tensor& x, const Tensor& out = {});
Tensor hardswish(const Tensor& x, const Tensor& out = {});
/// The weight has one slope, or one for each channel.
Tensor prelu(const Tensor& x, const Tensor& weight);

Tensor operator-(const Tensor& x);
Tensor operator+(const Operand& a, const Operand& b);
Tensor operator-(const Operand& a, const Operand& b);
Tensor operator*(const Operand& a, const Operand& b);
Tensor operator/(const Operand& a, const Operand& b);

// Reductions. No `dims` means all of them.

Tensor sum(const Tensor& x, const Shape& dims = {}, bool keepdim = false);
Tensor mean(const Tensor& x, const Shape& dims = {}, bool keepdim = false);
Tensor var(const Tensor& x, const Shape& dims = {}, int correction = 1, bool keepdim = false);
Tensor amax(const Tensor& x, const Shape& dims = {}, bool keepdim = false);
Tensor amin(const Tensor& x, const Shape& dims = {}, bool keepdim = false);
/// The first of equal maxima, as int64.
Tensor argmax(const Tensor& x, int dim, bool keepdim = false);
Tensor softmax(const Tensor& x, int dim);
Tensor log_softmax(const Tensor& x, int dim);
/// Adds in order, in float64. Integers give int64.
Tensor cumsum(const Tensor& x, int dim);

/// Values, and the int64 places that they had.
struct Chosen {
  Tensor values;
  Tensor indices;
};

// Sorting is stable, and takes NaN for the largest value.

Chosen sort(const Tensor& x, int dim = -1, bool descending = false);
Tensor argsort(const Tensor& x, int dim = -1, bool descending = false);
Chosen topk(const Tensor& x, int64_t k, int dim = -1, bool largest = true);

// Indexing. An index outside the dimension is an error on the CPU. Other devices cannot stop for it, and give NaN.

/// For dim 1: result[i][j] = x[i][index[i][j]].
Tensor gather(const Tensor& x, int dim, const Tensor& index);
Tensor index_select(const Tensor& x, int dim, const Tensor& index);
/// A copy of x, where for dim 1: result[i][index[i][j]] += source[i][j]. The sums are in the order of j.
Tensor scatter_add(const Tensor& x, int dim, const Tensor& index, const Tensor& source);
/// The same with = for +=. Where places repeat, the last j wins and has the gradient.
Tensor scatter(const Tensor& x, int dim, const Tensor& index, const Tensor& source);
/// Python's x[i, :, j] is index(x, {i, {}, j}). An index holds integers, which may count from the end, or is a mask.
Tensor index(const Tensor& x, const std::vector<Tensor>& indices);
/// A copy of x, with the `values` put in or added where `index` would read.
Tensor index_put(const Tensor& x, const std::vector<Tensor>& indices, const Tensor& values, bool accumulate = false);
/// Int64 [count, x.dim()]. Its shape depends on the values, so it reads them, as indexing by a mask does.
Tensor nonzero(const Tensor& x);
/// The weight's rows, as [..., features]. The row `padding_idx` gets no gradient.
Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<int64_t> padding_idx = {});
/// Float32 [..., classes]. The ignored label, -100, gives zeros, and any other that is no class gives NaN.
Tensor one_hot(const Tensor& labels, int64_t classes);

// Joining and padding.

Tensor cat(const std::vector<Tensor>& tensors, int dim = 0);
Tensor stack(const std::vector<Tensor>& tensors, int dim = 0);
/// Views of this size, with a shorter last one, or of these sizes.
std::vector<Tensor> split(const Tensor& x, int64_t size, int dim = 0);
std::vector<Tensor> split(const Tensor& x, const std::vector<int64_t>& sizes, int dim = 0);
/// At most so many views.
std::vector<Tensor> chunk(const Tensor& x, int64_t chunks, int dim = 0);
/// Without `dims`, it rolls the elements in row-major order.
Tensor roll(const Tensor& x, const Shape& shifts, const Shape& dims = {});
/// `amounts` are (before, after) pairs, from the last dimension backwards. Negative ones crop.
Tensor pad(const Tensor& x, const Shape& amounts, double value = 0);
/// Reflect mirrors about the edge without repeating it, and Replicate repeats it.
enum class PadMode { Constant, Reflect, Replicate };
Tensor pad(const Tensor& x, const Shape& amounts, PadMode mode);
Tensor flip(const Tensor& x, const Shape& dims);
/// From [..., C * factor^2, H, W] to [..., C, H * factor, W * factor], and likewise for 1 or 3 spatial dimensions.
Tensor pixel_shuffle(const Tensor& x, int64_t factor, int spatial_dims = 2);

// Products. A bias may be undefined.

Tensor matmul(const Tensor& a, const Tensor& b);
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});
/// As "bij,bjk->bik" or "...ii". It multiplies from left to right.
Tensor einsum(const std::string& equation, const std::vector<Tensor>& operands);

struct AttentionOptions {
  /// It broadcasts to [..., queries, keys]. A bool says which pairs count, and a number is added to their scores.
  Tensor mask;
  double dropout = 0;
  /// Query i sees only the keys up to i.
  bool is_causal = false;
  /// Without it, 1 / sqrt(features).
  std::optional<double> scale;
};

/// softmax(query key^T * scale) value, in float32, for tensors of [..., positions, features]. Its memory grows
/// only in step with the positions, unless there is dropout or the mask needs a gradient.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

/// Lists hold one value for each spatial dimension, or one for all.
struct ConvOptions {
  Shape stride = {1};
  Shape padding = {0};
  Shape dilation = {1};
  int64_t groups = 1;
  /// Only for conv_transpose.
  Shape output_padding = {0};
};

/// 1-D to 3-D, by the weight's rank. The weight is [out, in / groups, ...]; the result is channels-last.
Tensor conv(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const ConvOptions& options = {});
/// The weight is [in, out / groups, ...].
Tensor conv_transpose(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const ConvOptions& options = {});

// Pooling and resizing of [N, C, ...] with 1 to 3 spatial dimensions. No `stride` means the window, and `ceil_mode`
// keeps a last window that reaches beyond the padding.

Tensor max_pool(const Tensor& x, const Shape& window, const Shape& stride = {}, const Shape& padding = {0},
                const Shape& dilation = {1}, bool ceil_mode = false);
/// The indices count the pixels of one image in row-major order.
Chosen max_pool_with_indices(const Tensor& x, const Shape& window, const Shape& stride = {}, const Shape& padding = {0},
                             const Shape& dilation = {1}, bool ceil_mode = false);
Chosen adaptive_max_pool(const Tensor& x, const Shape& size);
/// Puts each value back at its index, among zeros. `output_size` has only the spatial sizes.
Tensor max_unpool(const Tensor& x, const Tensor& indices, const Shape& window, const Shape& stride = {},
                  const Shape& padding = {0}, const Shape& output_size = {});
/// With `count_include_pad`, padding counts as zeros. A `divisor_override` other than 0 takes the place of the count.
Tensor avg_pool(const Tensor& x, const Shape& window, const Shape& stride = {}, const Shape& padding = {0},
                bool ceil_mode = false, bool count_include_pad = true, int64_t divisor_override = 0);
/// Averages down, or repeats up, to `size`.
Tensor adaptive_avg_pool(const Tensor& x, const Shape& size);

/// Linear is also bilinear and trilinear, and Cubic bicubic.
enum class UpsampleMode { Nearest, NearestExact, Linear, Cubic };

/// Give `size` or `scale_factor`.
struct UpsampleOptions {
  Shape size;
  std::vector<double> scale_factor;
  UpsampleMode mode = UpsampleMode::Nearest;
  bool align_corners = false;
  bool antialias = false;
};

/// PyTorch's `interpolate`: it also shrinks.
Tensor upsample(const Tensor& x, const UpsampleOptions& options);

/// Bilinear is also linear and trilinear.
enum class GridMode { Bilinear, Nearest, Bicubic };
enum class GridPadding { Zeros, Border, Reflection };

struct GridSampleOptions {
  GridMode mode = GridMode::Bilinear;
  GridPadding padding_mode = GridPadding::Zeros;
  bool align_corners = false;
};

/// The values of x at the points of a grid [N, ..., spatial dimensions]. A point is (x, y, z), each from -1 to 1.
Tensor grid_sample(const Tensor& x, const Tensor& grid, const GridSampleOptions& options = {});
/// The grid for a result of `size` [N, C, ...], from matrices [N, 2, 3] or [N, 3, 4].
Tensor affine_grid(const Tensor& theta, const Shape& size, bool align_corners = false);

// Norms keep their input's dtype, with float32 statistics. Weight and bias may be undefined.

/// The statistics of one training batch: what batch norm's running ones move towards.
struct BatchStatistics {
  Tensor mean;
  Tensor unbiased_variance;
};

/// Normalises by the batch's own statistics, and gives them in `statistics` if that is not null.
Tensor batch_norm_training(const Tensor& x, const Tensor& weight, const Tensor& bias, BatchStatistics* statistics,
                           double eps = 1e-5);
/// When training, it updates the running statistics if they are defined.
Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight = {},
                  const Tensor& bias = {}, bool training = false, double momentum = 0.1, double eps = 1e-5);
Tensor instance_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {}, double eps = 1e-5);
Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);
Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);

// Random tensors draw their key from current_random_stream().

/// Uniform in [0, 1).
Tensor rand(const Shape& shape, DType dtype = DType::Float32, const Device& device = {});
Tensor randn(const Shape& shape, DType dtype = DType::Float32, const Device& device = {});
Tensor dropout(const Tensor& x, double probability, bool training = true);
/// Drops whole channels of [N, C, ...], as PyTorch's Dropout2d and Dropout3d do.
Tensor feature_dropout(const Tensor& x, double probability, bool training = true);

/// A hash of the tensors' shapes and bits, as 16 hex digits. Memory layout plays no part, and all NaNs are equal.
/// Making one only records its ops, so that it runs in the same plan as the ops before it.
class Fingerprint {
 public:
  explicit Fingerprint(const std::vector<Tensor>& tensors);
  std::string read() const;

 private:
  Tensor digests_;
  std::string shapes_;
};

}  // namespace tapeline

#pragma GCC visibility pop
