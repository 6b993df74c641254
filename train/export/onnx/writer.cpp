// The one file that includes ONNX's and protobuf's headers, which are slow to compile.
#include <onnx/checker.h>
#include <onnx/onnx_pb.h>
#include <tapeline/check.h>
#include <tapeline/execution.h>

#include "train/export/onnx/graph.h"
#include "train/export/onnx_module.h"

namespace tapeline::exporting {
namespace {

using onnx::AttributeProto;
using onnx::TensorProto;

/// The version of the file format that goes with the opset.
constexpr int kIrVersion = 8;

int element_type(DType dtype) {
  constexpr std::array kTypes = {TensorProto::BOOL,     TensorProto::UINT8, TensorProto::INT16,
                                 TensorProto::INT32,    TensorProto::INT64, TensorProto::FLOAT16,
                                 TensorProto::BFLOAT16, TensorProto::FLOAT, TensorProto::DOUBLE};
  return kTypes[static_cast<int>(dtype)];
}

void write(const OnnxGraph::Attributes::mapped_type& value, AttributeProto& attribute) {
  if (const auto* number = std::get_if<float>(&value)) {
    attribute.set_type(AttributeProto::FLOAT);
    attribute.set_f(*number);
  } else if (const auto* text = std::get_if<std::string>(&value)) {
    attribute.set_type(AttributeProto::STRING);
    attribute.set_s(*text);
  } else if (const auto* list = std::get_if<Integers>(&value)) {
    attribute.set_type(AttributeProto::INTS);
    for (const int64_t entry : *list) attribute.add_ints(entry);
  } else {
    const auto* dtype = std::get_if<DType>(&value);
    attribute.set_type(AttributeProto::INT);
    attribute.set_i(dtype != nullptr ? element_type(*dtype) : std::get<int64_t>(value));
  }
}

void write(const Port& port, onnx::ValueInfoProto& info) {
  info.set_name(port.name);
  onnx::TypeProto::Tensor& type = *info.mutable_type()->mutable_tensor_type();
  type.set_elem_type(TensorProto::FLOAT);
  for (const std::string& size : port.shape) {
    onnx::TensorShapeProto::Dimension& axis = *type.mutable_shape()->add_dim();
    size[0] <= '9' ? axis.set_dim_value(std::stoll(size)) : axis.set_dim_param(size);
  }
}

}  // namespace

std::string OnnxGraph::serialize(const Port& input, const Name& result, const Port& output,
                                 const std::map<std::string, std::string>& metadata,
                                 const std::string& description) const {
  onnx::ModelProto model;
  model.set_ir_version(kIrVersion);
  model.add_opset_import()->set_version(kOpset);
  model.set_producer_name("tapeline");
  model.set_producer_version(version());
  model.set_doc_string(description);
  for (const auto& [key, value] : metadata) {
    onnx::StringStringEntryProto& entry = *model.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }

  onnx::GraphProto& graph = *model.mutable_graph();
  graph.set_name("tapeline");
  write(input, *graph.add_input());
  write(output, *graph.add_output());
  for (const Constant& constant : constants_) {
    TensorProto& tensor = *graph.add_initializer();
    tensor.set_name(constant.name);
    tensor.set_data_type(element_type(constant.dtype));
    for (const int64_t size : constant.shape) tensor.add_dims(size);
    tensor.set_raw_data(constant.bytes);
  }
  for (const Node& node : nodes_) {
    onnx::NodeProto& written = *graph.add_node();
    written.set_name(node.outputs[0]);
    written.set_op_type(node.op);
    for (const Name& name : node.inputs) written.add_input(name == result ? output.name : name);
    for (const Name& name : node.outputs) written.add_output(name == result ? output.name : name);
    for (const auto& [name, value] : node.attributes) {
      AttributeProto& attribute = *written.add_attribute();
      attribute.set_name(name);
      write(value, attribute);
    }
  }
  if (model.ByteSizeLong() > INT32_MAX)
    fail<InputError>("its weights take more than the 2 GiB that an ONNX file holds");
  onnx::checker::check_model(model);
  return model.SerializeAsString();
}

}  // namespace tapeline::exporting
