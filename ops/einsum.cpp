// Einstein's notation. The operands are multiplied from left to right, each pair as one batch of matrices.

#include "ops/define.h"

namespace tapeline {
namespace {

/// An ellipsis stands for the last few of these labels.
constexpr std::string_view kEllipsisLabels = "01234567";

bool has_label(std::string_view labels, char label) { return labels.find(label) != std::string::npos; }

/// Those of `labels` that `others` has, or those that it lacks.
std::string labels_among(std::string labels, std::string_view others, bool wanted = true) {
  std::erase_if(labels, [&](char label) { return has_label(others, label) != wanted; });
  return labels;
}

/// A tensor with a letter for each dimension.
struct Labelled {
  /// Drops the dimensions that broadcast, and takes the diagonal of two that have the same label.
  Labelled simplified(const std::map<char, int64_t>& sizes) const {
    for (int dim = 0; dim < x.dim(); ++dim) {
      const std::string rest = std::string(labels).erase(dim, 1);
      if (x.size(dim) != sizes.at(labels[dim])) return Labelled{x.squeeze(dim), rest}.simplified(sizes);
      const int first = static_cast<int>(labels.find(labels[dim]));
      if (first == dim) continue;
      const Tensor square = x.movedim(dim, first + 1).flatten(first, first + 1);
      return Labelled{square.slice(first, 0, square.size(first), x.size(dim) + 1), rest}.simplified(sizes);
    }
    return *this;
  }

  /// Sums over the other labels.
  Labelled keeping(std::string_view kept) const {
    const std::string lost = labels_among(labels, kept, false);
    return {lost.empty() ? x : sum(x, dims_of(lost)), labels_among(labels, kept)};
  }

  Shape dims_of(std::string_view some) const {
    Shape dims;
    for (const char label : some) dims.push_back(static_cast<int64_t>(labels.find(label)));
    return dims;
  }

  Tensor as_matrices(const std::string& batch, const std::string& rows, const std::string& columns) const {
    Shape shape;
    for (const std::string& group : {batch, rows, columns}) {
      shape.push_back(1);
      for (const int64_t dim : dims_of(group)) shape.back() *= x.shape()[dim];
    }
    return x.permute(dims_of(batch + rows + columns)).reshape(shape);
  }

  Tensor x;
  std::string labels;
};

class Equation {
 public:
  Equation(const std::string& text, Inputs operands) : text_(text) {
    std::string rest = text, all;
    std::erase(rest, ' ');
    const size_t arrow = rest.find("->");
    const std::string result = arrow == std::string::npos ? "" : rest.substr(arrow + 2);
    rest = rest.substr(0, arrow) + ",";
    require(std::ranges::count(rest, ',') == std::ssize(operands), "has not one term for each operand");
    for (const Tensor& operand : operands) {
      const std::string term = rest.substr(0, rest.find(','));
      rest.erase(0, term.size() + 1);
      const std::string labels = spelt_out(term, operand.dim() + 3 - std::ssize(term));
      require(labels.size() == operand.dim(), fmt::format("does not fit an operand of {}", to_string(operand.shape())));
      for (int dim = 0; dim < operand.dim(); ++dim) {
        int64_t& size = sizes_.try_emplace(labels[dim], 1).first->second;
        if (size == 1) size = operand.size(dim);
        require(operand.size(dim) == 1 || operand.size(dim) == size,
                fmt::format("pairs the sizes {} and {}", size, operand.size(dim)));
      }
      terms_.push_back({operand, labels});
      all += labels;
    }
    for (Labelled& term : terms_) term = term.simplified(sizes_);
    // Without an arrow, the result has the ellipsis and then each letter that stands only once.
    for (const auto& [label, size] : sizes_) {
      if (has_label(kEllipsisLabels, label) || std::ranges::count(all, label) == 1) result_ += label;
    }
    if (arrow != std::string::npos) result_ = spelt_out(result, std::ssize(labels_among(result_, kEllipsisLabels)));
    const auto is_known_once = [&](char label) {
      return has_label(all, label) && std::ranges::count(result_, label) == 1;
    };
    require(std::ranges::all_of(result_, is_known_once), "has a letter in its result twice, or only there");
  }

  Tensor solve() const {
    Labelled product = terms_[0];
    for (size_t i = 1; i < terms_.size(); ++i) {
      std::string later = result_;
      for (const Labelled& term : std::span(terms_).subspan(i + 1)) later += term.labels;
      product = times(product.keeping(later + terms_[i].labels), terms_[i].keeping(later + product.labels), later);
    }
    product = product.keeping(result_);
    return product.x.permute(product.dims_of(labels_among(result_, product.labels))).reshape(shape_of(result_));
  }

 private:
  void require(bool holds, std::string_view fault) const {
    TAPELINE_CHECK(holds, "einsum: the equation '{}' {}", text_, fault);
  }

  /// With `count` labels in the place of its ellipsis.
  std::string spelt_out(std::string term, int64_t count) const {
    const size_t dots = term.find("...");
    if (dots != std::string::npos) term.erase(dots, 3);
    const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
    require(std::ranges::all_of(term, is_letter), "may have only letters and one '...' in each term");
    if (dots != std::string::npos && count > 0)
      term.insert(dots, kEllipsisLabels.substr(kEllipsisLabels.size() - count));
    return term;
  }

  Shape shape_of(std::string_view labels) const {
    Shape shape;
    for (const char label : labels) shape.push_back(sizes_.at(label));
    return shape;
  }

  /// Sums over the shared labels that are not needed `later`.
  Labelled times(const Labelled& a, const Labelled& b, std::string_view later) const {
    const std::string shared = labels_among(a.labels, b.labels), batch = labels_among(shared, later);
    const std::string inner = labels_among(shared, later, false);
    const std::string rows = labels_among(a.labels, shared, false), columns = labels_among(b.labels, shared, false);
    const Tensor left = a.as_matrices(batch, rows, inner), right = b.as_matrices(batch, inner, columns);
    const Tensor product = inner.empty()               ? left * right
                           : is_floating(left.dtype()) ? matmul(left, right)
                                                       : sum(left.unsqueeze(3) * right.unsqueeze(1), {2});
    return {product.reshape(shape_of(batch + rows + columns)), batch + rows + columns};
  }

  std::string text_;
  std::vector<Labelled> terms_;
  std::string result_;
  std::map<char, int64_t> sizes_;
};

const Op& kEinsum = define_op(
    {.name = "einsum", .arity = -1, .cast_policy = CastPolicy::Lower, .options = {{"equation", "..."}}},
    [](Inputs operands, const Options& options) { return Equation(options.text("equation"), operands).solve(); });

}  // namespace

Tensor einsum(const std::string& equation, const std::vector<Tensor>& operands) {
  return kEinsum(std::vector<Operand>(operands.begin(), operands.end()), {{"equation", equation}});
}

}  // namespace tapeline
