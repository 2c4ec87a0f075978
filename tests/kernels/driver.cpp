// Runs one kernel without ggml, for driver.py. Numbers come as arguments and arrays on stdin, both
// in the order in which they are read below. The result goes to stdout.
//
//   driver                                 lists the usable sets, each with its types
//   driver SET THREADS multiply NUMBER...
//   driver SET THREADS attend NUMBER...
#include <pthread.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <thread>

#include "kernels/kernels.h"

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

template <class Work>
void in_team(int threads, Work work) {
  pthread_barrier_t barrier;
  pthread_barrier_init(&barrier, nullptr, threads);
  const auto wait = [](void* at) { pthread_barrier_wait(static_cast<pthread_barrier_t*>(at)); };
  std::atomic<int64_t> tickets{0};
  std::vector<std::thread> team;
  for (int i = 0; i < threads; i++)
    team.emplace_back(work, Team{i, threads, wait, &barrier, &tickets});
  for (std::thread& thread : team) thread.join();
  if (tickets) fail("tickets were left for the next operation");
}

const std::byte* receive_matrix(const Format& format, const Packing& packing, bool packed) {
  const std::byte* matrix = receive(packing.rows * packing.row_bytes());
  if (!packed) return matrix;
  std::byte* panels = fenced(packing.bytes());
  format.pack(matrix, packing.row_bytes(), packing.rows, packing.depth, panels);
  return panels;
}

void multiply(const KernelSet& kernels, int threads) {
  const Format& format = *kernels.format(Type(integer()));
  const bool packed = integer();
  const Packing packing{format.layout, kernels.lanes, integer(), integer()};

  std::vector<const float*> inputs(integer());
  for (const float*& input : inputs) input = receive<float>(packing.depth);
  std::vector<Product::Column> columns(integer());
  for (auto& column : columns) column = {*receive<int64_t>(1), fenced<float>(packing.rows)};
  std::vector<Product::Group> groups;
  for (int64_t first = 0; first < int64_t(columns.size());) {
    const std::byte* matrix = receive_matrix(format, packing, packed);
    for (const int64_t end = first + integer(); first < end; first += groups.back().columns)
      groups.push_back({matrix, first, std::min(kGroupColumns, end - first)});
  }

  const size_t row_stride = packed ? 0 : packing.row_bytes();
  const Product product{packing.rows,           packing.depth,          row_stride,
                        inputs.data(),          int64_t(inputs.size()), groups.data(),
                        int64_t(groups.size()), columns.data(),         int64_t(columns.size())};
  std::byte* encoded = fenced(format.encoded_bytes(product.depth, product.input_count, threads));
  const size_t scratch = format.own_scratch_bytes(product.depth, product.column_count);
  in_team(threads, [&](const Team& team) {
    format.encode(product, team, encoded);
    format.multiply(product, team, encoded, fenced(scratch + -scratch % kAlignment));
  });
  for (const auto& column : columns) std::fwrite(column.out, sizeof(float), product.rows, stdout);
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

void attend(const KernelSet& kernels, int threads) {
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
  std::byte* scratch = fenced(kernels.attention_scratch_bytes(op, threads));
  in_team(threads, [&](const Team& team) { kernels.attend(op, team, scratch); });
  std::fwrite(op.out.data, slice, op.slices, stdout);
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
  const int threads = integer();
  (word() == "attend" ? attend : multiply)(**set, threads);
}
