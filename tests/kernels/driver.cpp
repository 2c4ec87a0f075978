// Runs one kernel without ggml, for driver.py. Numbers come as arguments and arrays on stdin, both
// in the order in which they are read below. The result goes to stdout.
//
//   driver                                 lists the usable sets, each with its types
//   driver SET THREADS multiply NUMBER...
//   driver SET THREADS attend NUMBER...
//   driver SET THREADS delta-net NUMBER...
//   driver SET THREADS convolve NUMBER...
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>

#include "kernels/codebooks.h"
#include "kernels/products.h"

#define DECLARE(set)               \
  namespace tenuto::set {          \
  extern const KernelSet kKernels; \
  }
DECLARE(simde_avxvnni)
DECLARE(simde_avx512)
DECLARE(simde_avx512vnni)

using namespace tenuto;

namespace {

char** arguments;

std::string_view word() { return *++arguments; }
int integer() { return std::atoi(*++arguments); }
float real() { return std::strtof(*++arguments, nullptr); }

[[noreturn]] void fail(const char* reason) {
  std::fprintf(stderr, "%s\n", reason);
  std::exit(1);
}

// Memory full of NaN that ends at a forbidden page, so that even under emulation a kernel cannot
// touch one byte too many. AddressSanitizer also watches what lies before it.
template <class T = std::byte>
T* fenced(size_t count) {
  const size_t page = sysconf(_SC_PAGESIZE), bytes = count * sizeof(T);
  const size_t room = (bytes / page + 2) * page;
  auto* memory = static_cast<std::byte*>(
      mmap(nullptr, room + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (mprotect(memory, room, PROT_READ | PROT_WRITE)) fail("out of memory");
  ASAN_POISON_MEMORY_REGION(memory, room - bytes);
  return static_cast<T*>(std::memset(memory + room - bytes, 0xFF, bytes));
}

template <class T = std::byte>
T* receive(size_t count) {
  T* values = fenced<T>(count);
  if (std::fread(values, sizeof(T), count, stdin) != count) fail("stdin ended early");
  return values;
}

void multiply(const KernelSet& kernels, Team& team) {
  codebooks = *receive<Codebooks>(1);
  const Format& format = *kernels.format(Type(integer()));
  const bool packed = integer();
  const size_t row_bytes = integer();
  const Packing packing{format.layout, kernels.lanes, integer(), integer(), integer()};

  Products products{kernels.lanes, packing.depth, {}, {}, {}, {}};
  products.inputs.resize(integer());
  for (const float*& input : products.inputs) input = receive<float>(packing.depth);
  for (int64_t matrix = 0, first = 0; matrix < packing.matrices; matrix++) {
    for (int count = integer(); count > 0; count--) products.columns.push_back(*receive<Column>(1));
    const int64_t end = products.columns.size();
    products.add_columns(matrix, 0, {std::exchange(first, end), end});
  }

  const size_t matrix_bytes = packing.rows * row_bytes,
               outputs = products.columns.size() * packing.rows;
  Rows data{receive(packing.matrices * matrix_bytes), {row_bytes, matrix_bytes, 0}};
  if (packed) {
    std::byte* panels = fenced(packing.bytes());
    for (int64_t matrix = 0; matrix < packing.matrices; matrix++)
      format.pack(data.at(0, matrix, 0), row_bytes, packing.rows, packing.depth,
                  panels + packing.offset({0, packing.rows}, matrix, 0));
    data = {panels, {}};
  }
  float* out = fenced<float>(outputs);
  products.weights.push_back({&format,
                              nullptr,
                              format.encoding,
                              format.input_bytes(packing.depth),
                              data,
                              packing.rows,
                              {packing.matrices, 1},
                              out});
  products.compute(team, fenced(products.scratch_bytes(team.size())));
  std::fwrite(out, sizeof(float), outputs, stdout);
}

// One for all slices.
Attention::Cache receive_cache(int kv_heads) {
  const Type type = Type(integer());
  const int cells = integer(), width = integer();
  const size_t row = integer();
  const auto copy = [](const void* from, float* to, int64_t n) { std::memcpy(to, from, 4 * n); };
  return {{receive(kv_heads * cells * row), {row, cells * row, 0}}, type, width, row, copy};
}

// [slice, head, token], with rows of `row` bytes.
Rows receive_rows(size_t slices, size_t heads, size_t tokens, size_t row) {
  return {receive(slices * heads * tokens * row), {row, tokens * row, heads * tokens * row}};
}

void attend(const KernelSet& kernels, Team& team) {
  Attention op{};
  op.slices = integer(), op.heads = integer(), op.tokens = integer();
  op.kv_heads = integer(), op.columns = integer();
  op.scale = real(), op.soft_cap = real(), op.max_bias = real();
  op.keys = receive_cache(op.kv_heads), op.values = receive_cache(op.kv_heads);
  op.queries = receive_rows(op.slices, op.heads, op.tokens, op.keys.width * sizeof(float));
  op.mask = receive_rows(op.slices, 1, op.tokens, op.columns * sizeof(uint16_t));
  if (integer()) op.cells = receive_rows(op.slices, 1, 1, op.columns * sizeof(int32_t));
  if (integer()) op.sinks = receive<float>(op.heads);

  const size_t row = op.values.width * sizeof(float), slice = op.tokens * op.heads * row;
  op.out = {fenced(op.slices * slice), {op.heads * row, row, slice}};
  kernels.attend(op, team, fenced(kernels.attention_scratch_bytes(op, team.size())));
  std::fwrite(op.out.data, slice, op.slices, stdout);
}

void delta_net(const KernelSet& kernels, Team& team) {
  DeltaNet op{};
  op.sequences = integer(), op.tokens = integer(), op.heads = integer();
  op.key_heads = integer(), op.width = integer(), op.snapshots = integer();
  op.decays_per_head = integer();
  const size_t row = op.width * sizeof(float), square = op.width * row;
  const auto inputs = [&](size_t heads, size_t bytes) {
    return receive_rows(op.sequences, op.tokens, heads, bytes);
  };
  op.queries = inputs(op.key_heads, row), op.keys = inputs(op.key_heads, row);
  op.values = inputs(op.heads, row);
  op.decays = inputs(op.heads, op.decays_per_head ? sizeof(float) : row);
  op.betas = inputs(op.heads, sizeof(float));
  op.states = receive_rows(1, op.sequences, op.heads, square);

  op.out = op.values, op.new_states = op.states;
  op.out.data = fenced(op.sequences * op.out.stride[2]);
  op.new_states.data = fenced(op.snapshots * op.states.stride[2]);
  kernels.delta_net(op, team);
  std::fwrite(op.out.data, op.out.stride[2], op.sequences, stdout);
  std::fwrite(op.new_states.data, op.states.stride[2], op.snapshots, stdout);
}

void convolve(const KernelSet& kernels, Team& team) {
  Convolution op{};
  op.sequences = integer(), op.tokens = integer(), op.taps = integer(), op.channels = integer();
  op.inputs = receive_rows(1, op.sequences, op.channels, (op.tokens + op.taps - 1) * sizeof(float));
  op.weights = receive_rows(1, 1, op.channels, op.taps * sizeof(float));
  op.weights.stride[1] = 0;
  const size_t row = op.channels * sizeof(float);
  op.out = {fenced(op.sequences * op.tokens * row), {row, op.tokens * row, 0}};
  kernels.convolve(op, team);
  std::fwrite(op.out.data, op.tokens * row, op.sequences, stdout);
}

void describe(const KernelSet& kernels) {
  std::printf("%s", kernels.name);
  for (int i = 0; i < kernels.format_count; i++) std::printf(" %d", int(kernels.formats[i].type));
  std::printf("\n");
}

}  // namespace

int main(int count, char** values) {
  std::vector<const KernelSet*> sets = usable_kernel_sets();
#ifdef WITH_SIMDE
  sets.insert(sets.end(),
              {&simde_avxvnni::kKernels, &simde_avx512::kKernels, &simde_avx512vnni::kKernels});
#endif
  if (count == 1) {
    for (const KernelSet* kernels : sets) describe(*kernels);
    return 0;
  }

  arguments = values;
  const std::string_view name = word();
  const auto set = std::find_if(sets.begin(), sets.end(), [&](auto* s) { return s->name == name; });
  if (set == sets.end()) fail("this processor cannot run that set");
  Team team;
  team.resize(integer());
  const std::string_view kernel = word();
  (kernel == "attend"      ? attend
   : kernel == "delta-net" ? delta_net
   : kernel == "convolve"  ? convolve
                           : multiply)(**set, team);
}
