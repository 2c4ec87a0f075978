#include "bridge/ggml.h"

#include <cctype>
#include <set>
#include <stdexcept>

namespace tenuto::ggml {

Functions api;

namespace {

const std::map<std::string, Op> kOps{
    {"MUL", Op::Mul},          {"CONCAT", Op::Concat},
    {"GLU", Op::Gate},         {"UNARY", Op::Unary},
    {"RMS_NORM", Op::RmsNorm}, {"SSM_CONV", Op::Convolution},
    {"SSM_SCAN", Op::Scan},    {"GATED_DELTA_NET", Op::DeltaNet},
    {"MUL_MAT", Op::MulMat},   {"MUL_MAT_ID", Op::MulMatId},
    {"CPY", Op::Copy},         {"CONT", Op::Contiguous},
    {"RESHAPE", Op::Reshape},  {"VIEW", Op::View},
    {"PERMUTE", Op::Permute},  {"TRANSPOSE", Op::Transpose},
    {"GET_ROWS", Op::GetRows}, {"SET_ROWS", Op::SetRows},
    {"SOFT_MAX", Op::SoftMax}, {"FLASH_ATTN_EXT", Op::FlashAttention}};

const std::set<std::string> kIndependent{
    "add",      "add_id",    "argsort",  "clamp", "concat",   "cont",     "cpy",  "div",
    "get_rows", "glu",       "l2_norm",  "mul",   "norm",     "rms_norm", "rope", "scale",
    "set_rows", "soft_max",  "sum_rows", "unary", "cumsum",   "dup",      "fill", "pad",
    "repeat",   "rwkv_wkv7", "sqr",      "sqrt",  "ssm_conv", "ssm_scan", "sub",  "top_k"};

template <class Function>
Function* symbol(const FindSymbol& find, const std::string& name) {
  const uintptr_t address = find(name);
  if (!address) throw std::runtime_error("ggml does not export " + name);
  return reinterpret_cast<Function*>(address);
}

template <class Function>
void resolve(const FindSymbol& find, const std::string& name, Function*& function) {
  function = symbol<Function>(find, name);
}

}  // namespace

void connect(const FindSymbol& find) {
  const auto op_name = symbol<const char*(Op)>(find, "ggml_op_name");
  for (const auto& [name, op] : kOps)
    if (name != op_name(op)) throw std::runtime_error("ggml has another number for " + name);

  for (int op = 0; op < int(Op::Count); op++) {
    std::string name = op_name(Op(op));
    for (char& letter : name) letter = char(std::tolower(letter));
    if (kIndependent.count(name))
      resolve(find, "ggml_compute_forward_" + name, api.independent[Op(op)]);
  }

  resolve(find, "ggml_graph_plan", api.graph_plan);
  resolve(find, "ggml_graph_compute", api.graph_compute);
  resolve(find, "ggml_get_type_traits", api.type_traits);
  resolve(find, "ggml_get_type_traits_cpu", api.cpu_type_traits);
  resolve(find, "ggml_backend_cpu_buffer_type", api.cpu_buffer_type);
  resolve(find, "_Z39ggml_backend_cpu_get_extra_buffer_typesv", api.extensions);

  Registry* registry = api.cpu_registry = symbol<Registry*()>(find, "ggml_backend_cpu_reg")();
  api.cpu_device = symbol<Device*(void*, size_t)>(find, "ggml_backend_reg_dev_get")(registry, 0);

  const auto device_at = symbol<Device*(size_t)>(find, "ggml_backend_dev_get");
  const auto type_of = symbol<int(Device*)>(find, "ggml_backend_dev_type");
  for (size_t i = symbol<size_t()>(find, "ggml_backend_dev_count")(); i-- > 0;)
    if (type_of(device_at(i)) == kAcceleratorDevice) api.helper_devices.push_back(device_at(i));

  // The device copies the list of extensions when first asked for it, and llama.cpp offers weights
  // to those in the copy. Asking now keeps ours out of it, and so away from stock models.
  using Listing = BufferType**(void* device);
  const auto lookup =
      symbol<Listing*(void*, const char*)>(find, "ggml_backend_reg_get_proc_address");
  lookup(registry, "ggml_backend_dev_get_extra_bufts")(api.cpu_device);
}

std::map<std::string, size_t> abi_facts() {
#define FIELD(theirs, their_field, Ours, our_field) \
  {"offsetof(" #theirs ", " #their_field ")", offsetof(Ours, our_field)}
#define TENSOR(field) FIELD(ggml_tensor, field, Tensor, field)
#define TYPE(name) {"GGML_TYPE_" #name, size_t(Type::name)}
  // clang-format off
  std::map<std::string, size_t> facts{
      {"sizeof(ggml_tensor)", sizeof(Tensor)},
      TENSOR(type), TENSOR(buffer), TENSOR(ne), TENSOR(nb), TENSOR(op), TENSOR(op_params), TENSOR(flags),
      TENSOR(src), TENSOR(view_src), TENSOR(data), TENSOR(name), TENSOR(extra),
      FIELD(ggml_type_traits, type_name, TypeTraits, name),
      FIELD(ggml_type_traits, blck_size, TypeTraits, block_values),
      FIELD(ggml_type_traits, type_size, TypeTraits, block_bytes),
      FIELD(ggml_type_traits, to_float, TypeTraits, to_float),
      FIELD(ggml_type_traits_cpu, from_float, CpuTypeTraits, from_float),
      FIELD(ggml_type_traits_cpu, vec_dot, CpuTypeTraits, vec_dot),
      FIELD(ggml_type_traits_cpu, vec_dot_type, CpuTypeTraits, vec_dot_type),
      {"sizeof(ggml_cplan)", sizeof(Plan)},
      FIELD(ggml_cplan, work_data, Plan, work_data),
      {"-GGML_STATUS_ALLOC_FAILED", -kAllocationFailed},
      {"GGML_BACKEND_BUFFER_USAGE_WEIGHTS", kWeightsUsage},
      {"GGML_BACKEND_BUFFER_USAGE_COMPUTE", kComputeUsage},
      {"GGML_BACKEND_DEVICE_TYPE_ACCEL", kAcceleratorDevice},
      {"GGML_GLU_OP_GEGLU", kGeluGate}, {"GGML_GLU_OP_SWIGLU_OAI", kLimitedGate},
      {"GGML_UNARY_OP_GELU", kGelu}, {"GGML_OP_COUNT", size_t(Op::Count)},
      {"GGML_TENSOR_FLAG_COMPUTE", kComputeFlag},
      TYPE(F32), TYPE(F16), TYPE(Q4_0), TYPE(Q4_1), TYPE(Q5_0), TYPE(Q5_1), TYPE(Q8_0),
      TYPE(Q2_K), TYPE(Q3_K), TYPE(Q4_K), TYPE(Q5_K), TYPE(Q6_K), TYPE(IQ4_NL), TYPE(IQ4_XS),
      TYPE(BF16), TYPE(MXFP4), TYPE(NVFP4), TYPE(TQ2_0), TYPE(Q1_0), TYPE(IQ1_S),
      TYPE(IQ1_M), TYPE(IQ2_XXS), TYPE(IQ2_XS), TYPE(IQ2_S), TYPE(IQ3_XXS), TYPE(IQ3_S)};
  // clang-format on
  for (const auto& [name, op] : kOps) facts["GGML_OP_" + name] = size_t(op);
  return facts;
}

}  // namespace tenuto::ggml
