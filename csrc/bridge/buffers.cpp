#include "bridge/buffers.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "bridge/accelerator.h"

namespace tenuto {
namespace {

using ggml::Buffer;
using ggml::BufferType;
using ggml::Tensor;

Buffer* (*stock_alloc)(BufferType*, size_t);

#ifdef __linux__
// The whole pages inside some memory.
struct Pages {
  std::byte *buffer, *begin, *end;

  explicit Pages(Buffer* of) : Pages(static_cast<std::byte*>(of->get_base(of)), of->size) {}
  Pages(std::byte* memory, size_t size) : buffer(memory) {
    const size_t page = sysconf(_SC_PAGESIZE);
    const size_t before = std::min(-uintptr_t(buffer) % page, size);
    begin = buffer + before;
    end = begin + (size - before) / page * page;
  }

  bool advise(int advice) const { return madvise(begin, end - begin, advice) == 0; }
};

// Discarded pages read as zeros, and take no memory until they are written. It is caches that are
// cleared, and they fill from the start of every layer: huge pages would waste 2 MB on each.
void clear_lazily(Buffer* buffer, uint8_t value) {
  const Pages pages(buffer);
  pages.advise(MADV_NOHUGEPAGE);
  if (value || !pages.advise(MADV_DONTNEED)) {
    std::memset(pages.buffer, value, buffer->size);
    return;
  }
  std::fill(pages.buffer, pages.begin, std::byte{});
  std::fill(pages.end, pages.buffer + buffer->size, std::byte{});
}

void tune(Buffer* buffer) {
  Pages(buffer).advise(MADV_HUGEPAGE);
  buffer->clear = clear_lazily;
}

// Clearing new pages takes the system as long as packing takes us, so another core does it ahead.
// This changes no byte, which makes it harmless even if the buffer is freed meanwhile.
std::future<void> populate(std::byte* memory, size_t size) {
  return std::async(std::launch::async | std::launch::deferred, [pages = Pages(memory, size)] {
    constexpr int kPopulateWrite = 23;       // since Linux 5.14
    constexpr ptrdiff_t kStretch = 4 << 20;  // the address space is locked during each
    for (ptrdiff_t at = 0, all = pages.end - pages.begin; at < all; at += kStretch)
      if (madvise(pages.begin + at, std::min(kStretch, all - at), kPopulateWrite)) return;
  });
}
#else
void tune(Buffer*) {}
std::future<void> populate(std::byte*, size_t) { return {}; }
#endif

Buffer* alloc_host(BufferType* type, size_t size) {
  Buffer* buffer = stock_alloc(type, size);
  if (buffer && Accelerator::current()) tune(buffer);
  return buffer;
}

[[noreturn]] void refuse(const Tensor& tensor, const char* reason) {
  std::fprintf(stderr, "tenuto: cannot pack %s: %s\n", tensor.name, reason);
  std::abort();  // ggml's callbacks have no way to fail
}

Packing checked_packing(const Tensor& tensor) {
  const Accelerator* accelerator = Accelerator::current();
  if (!accelerator || !format_of(accelerator->kernels, tensor)) refuse(tensor, "no kernel for it");
  return packing_of(accelerator->kernels, tensor);
}

// An adapter's tensors ask for the buffer type of the weights that they change. They are loaded
// outside the accelerator, and get plain memory.
size_t packed_bytes(BufferType*, const Tensor* tensor) {
  return Accelerator::current() ? checked_packing(*tensor).bytes() : tensor->nb[3] * tensor->ne[3];
}

// llama.cpp reads each tensor whole, the largest first, before we pack it. Pages for later ones are
// made ready only once that takes little memory, or the load would need more than the model does.
void prepare_pages(Accelerator& loader, Buffer* buffer, const Tensor& tensor, size_t bytes) {
  constexpr size_t kLittleBytes = 16 << 20;
  if (loader.team.topology().size() > 1) return;  // no page may be touched before it is placed
  if (bytes > kLittleBytes)
    loader.populating = populate(tensor.data + bytes / 3, bytes - bytes / 3);
  else if (std::exchange(loader.populated, buffer) != buffer)
    loader.populating = populate(static_cast<std::byte*>(buffer->get_base(buffer)), buffer->size);
}

void pack(Buffer* buffer, Tensor* tensor, const void* data, size_t offset, size_t size) {
  const Packing packing = checked_packing(*tensor);
  if (offset || size != packing.matrices * tensor->nb[2])
    refuse(*tensor, "it was not written whole");
  Accelerator& accelerator = *Accelerator::current();
  prepare_pages(accelerator, buffer, *tensor, packing.bytes());
  if (accelerator.pager) read_ahead(data, size);
  const Format* format = format_of(accelerator.kernels, *tensor);
  const Topology& topology = accelerator.team.topology();
  for (int node = 0; node < topology.size(); node++) {
    const Range rows = topology.part(node, packing.rows, packing.pair());
    const auto start = [&](int64_t matrix) {
      return tensor->data + packing.offset(rows, matrix, rows.begin);
    };
    topology.place(node, start(0), start(packing.matrices) - start(0));
    const std::byte* from = static_cast<const std::byte*>(data) + rows.begin * tensor->nb[1];
    for (int64_t i = 0; i < packing.matrices; i++)
      format->pack(from + i * tensor->nb[2], tensor->nb[1], rows.size(), packing.depth, start(i));
  }
}

Buffer* alloc_packed(BufferType* type, size_t size) {
  Buffer* buffer = alloc_host(ggml::api.cpu_buffer_type(), size);
  if (!buffer || !Accelerator::current()) return buffer;
  buffer->type = type;
  buffer->set_tensor = pack;
  buffer->get_tensor = buffer->cpy_tensor = buffer->memset_tensor = nullptr;
  return buffer;
}

Buffer* elsewhere;  // of the host's type. It owns none of its tensors.

void borrow(Buffer*, Tensor* tensor, const void* address, size_t, size_t) {
  std::memcpy(&tensor->data, address, sizeof tensor->data);
  tensor->buffer = elsewhere;
}

Buffer* alloc_borrowed(BufferType* type, size_t size) {
  Buffer* buffer = stock_alloc(ggml::api.cpu_buffer_type(), size);
  if (!buffer) return nullptr;
  buffer->type = type;
  buffer->set_tensor = borrow;
  return buffer;
}

BufferType packed_type{}, borrowed_type{};

}  // namespace

BufferType* packed_buffer_type() { return &packed_type; }
BufferType* borrowed_buffer_type() { return &borrowed_type; }

void install_buffers() {
  BufferType* host = ggml::api.cpu_buffer_type();
  stock_alloc = host->alloc_buffer;
  host->alloc_buffer = alloc_host;

  packed_type.get_name = [](BufferType*) { return "Tenuto"; };
  packed_type.alloc_buffer = alloc_packed;
  packed_type.get_alignment = host->get_alignment;
  packed_type.get_alloc_size = packed_bytes;
  packed_type.device = ggml::api.cpu_device;

  borrowed_type = packed_type;
  borrowed_type.get_name = [](BufferType*) { return "Borrowed"; };
  borrowed_type.alloc_buffer = alloc_borrowed;
  borrowed_type.get_alloc_size = [](BufferType*, const Tensor*) { return sizeof(void*); };
  elsewhere = stock_alloc(host, 1);
  elsewhere->usage = ggml::kWeightsUsage;
}

}  // namespace tenuto
