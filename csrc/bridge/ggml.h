// All that we know of ggml's internals, as of the llama.cpp in llama-cpp-python 0.3.38.
//
// We neither include its headers nor link against it, so that Tenuto builds without it, and talks
// to the very copy that Python loaded. `abi_facts` lets a test compare us with the installed
// headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace tenuto::ggml {

enum class Op : int32_t {
  None = 0,
  Mul = 6,
  Concat = 21,
  RmsNorm = 24,
  MulMat = 28,
  MulMatId = 29,
  Copy = 33,
  Contiguous = 34,
  Reshape = 35,
  View = 36,
  Permute = 37,
  Transpose = 38,
  GetRows = 39,
  SetRows = 41,
  SoftMax = 43,
  FlashAttention = 71,
  Convolution = 73,
  Scan = 74,
  DeltaNet = 83,
  Unary = 89,
  Gate = 98,
  Count = 101,
};

inline bool is_view(Op op) {
  return op == Op::None || op == Op::Reshape || op == Op::View || op == Op::Permute ||
         op == Op::Transpose;
}

constexpr int32_t kComputeFlag = 16;  // a node without it is skipped
constexpr int kGeluGate = 1, kLimitedGate = 3, kGelu = 8;
constexpr int kSuccess = 0, kAllocationFailed = -2;

struct Buffer;

struct Tensor {
  Type type;
  Buffer* buffer;
  int64_t ne[4];  // sizes, innermost first
  size_t nb[4];   // strides in bytes
  Op op;
  int32_t op_params[16];
  int32_t flags;
  Tensor* src[10];
  Tensor* view_src;
  size_t view_offs;
  std::byte* data;
  char name[64];
  void* extra;
  char padding[8];
};

struct BufferType {
  const char* (*get_name)(BufferType*);
  Buffer* (*alloc_buffer)(BufferType*, size_t);
  void* alloc_buffer_n;
  size_t (*get_alignment)(BufferType*);
  void* get_max_size;
  size_t (*get_alloc_size)(BufferType*, const Tensor*);
  void* get_alloc_size_n;
  void* is_host;
  void* device;
  void* context;
};

struct Buffer {
  void* free_buffer;
  void* (*get_base)(Buffer*);
  void* init_tensor;
  void* memset_tensor;
  void (*set_tensor)(Buffer*, Tensor*, const void* data, size_t offset, size_t size);
  void* get_tensor;
  void* set_tensor_2d;
  void* get_tensor_2d;
  void* cpy_tensor;
  void (*clear)(Buffer*, uint8_t value);
  void* reset;
  void* set_tensor_n;
  void* get_tensor_n;
  void* cpy_tensor_n;
  BufferType* type;
  void* context;
  size_t size;
  int32_t usage;
};

constexpr int32_t kWeightsUsage = 1, kComputeUsage = 2;

struct Registry {
  int api_version;
  void* get_name;
  void* get_device_count;
  void* get_device;
  void* (*get_proc_address)(Registry*, const char* name);
};

struct Graph {
  int size, node_count, leaf_count;
  Tensor** nodes;
  void* unused[9];  // by the CPU back end, if there is one node
};

struct Backend {
  struct Context {
    int threads;
  };

  void* guid;
  void* earlier_functions[12];
  int (*graph_compute)(Backend*, Graph*);
  void* event_functions[2];
  void (*graph_optimize)(Backend*, Graph*, void*);
  void* device;
  Context* context;
};

struct Device {
  void* earlier_functions[5];
  Backend* (*init_backend)(Device*, const char* options);
  void* buffer_functions[3];
  bool (*supports_op)(Device*, const Tensor*);
};

constexpr int kAcceleratorDevice = 3;

struct Plan {
  size_t work_size;
  std::byte* work_data;
  int threads;
  void *threadpool, *abort_callback, *abort_callback_data;
  bool use_ref;
};

struct ComputeParams {
  int ith, nth;
  size_t wsize;
  std::byte* wdata;
  void* threadpool;
  bool use_ref;
};

struct TypeTraits {
  const char* name;
  int64_t block_values;
  int64_t block_interleave;
  size_t block_bytes;
  bool is_quantized;
  void (*to_float)(const void*, float*, int64_t);
  void* from_float_ref;
};

struct CpuTypeTraits {
  void (*from_float)(const float*, void*, int64_t);
  void (*vec_dot)(int, float*, size_t, const void*, size_t, const void*, size_t, int);
  Type vec_dot_type;
  int64_t nrows;
};

// ggml::cpu::extra_buffer_type: the `context` of a BufferType in the CPU back end's list.
struct Extension {
  virtual ~Extension() = default;
  virtual bool supports_op(void* device, const Tensor* node) = 0;
  virtual void* get_tensor_traits(const Tensor* node) = 0;
};

struct Functions {
  Plan (*graph_plan)(const Graph*, int threads, void* threadpool);
  int (*graph_compute)(Graph*, Plan*);
  const TypeTraits* (*type_traits)(Type);
  const CpuTypeTraits* (*cpu_type_traits)(Type);
  BufferType* (*cpu_buffer_type)();
  std::vector<BufferType*>& (*extensions)();
  // ggml's code for the common operations in which no thread waits for another.
  std::map<Op, void (*)(const ComputeParams*, Tensor*)> independent;
  Registry* cpu_registry;
  Device* cpu_device;
  std::vector<Device*> helper_devices;  // such as BLAS, which compute in the CPU's memory
};
extern Functions api;

// The address of a symbol in the loaded libraries, or 0.
using FindSymbol = std::function<uintptr_t(const std::string&)>;

// Fills `api`. Throws if the libraries are not the ones described above.
void connect(const FindSymbol& find);

inline size_t row_bytes(Type type, int64_t values) {
  const TypeTraits* traits = api.type_traits(type);
  return values / traits->block_values * traits->block_bytes;
}

// C expressions over ggml's public headers, and the values that we take them to have.
std::map<std::string, size_t> abi_facts();

}  // namespace tenuto::ggml
