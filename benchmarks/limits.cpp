// The most that this machine can do: `limits THREADS` prints the bytes that it reads from memory in
// a second, and its 8-bit multiply-adds in a second. limits.py builds it with -march=native.
// Each figure is the best of several short trials, since whatever disturbs one can only slow it.

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

namespace {

// `multiply_add` does one product for each byte of a vector. Without a dot product instruction,
// sums stay in 16 bits and are never widened, which no real kernel can afford.
#if defined(__AVX512BW__)
constexpr size_t kWidth = 64;
#elif defined(__AVX2__)
constexpr size_t kWidth = 32;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr size_t kWidth = 16;
#else
#error "This needs AVX2, or NEON with dot product."
#endif

using Vector = long long __attribute__((vector_size(kWidth)));

#if defined(__ARM_FEATURE_DOTPROD)
void keep(Vector& value) { asm volatile("" : "+w"(value)); }
#else
void keep(Vector& value) { asm volatile("" : "+v"(value)); }
#endif

void multiply_add(Vector& sum, Vector a, Vector b) {
#if defined(__ARM_FEATURE_DOTPROD)
  asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#elif defined(__AVX512VNNI__)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  Vector pairs;
  asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
               : "+v"(sum), "=&v"(pairs)
               : "v"(a), "v"(b));
#endif
}

constexpr size_t kLine = 64, kHugePage = 2 << 20;
constexpr size_t kSums = 12, kPasses = 5'000'000;

void multiply() {
  Vector sums[kSums] = {}, a = Vector{} + 0x0102030405060708, b = a + a;
  for (size_t pass = 0; pass < kPasses; ++pass) {
#pragma GCC unroll 12
    for (Vector& sum : sums) multiply_add(sum, a, b);
  }
}

// Reads `Streams` parts side by side, and prefetches `Ahead` bytes ahead into the cache `Level`.
template <size_t Streams, size_t Ahead, int Level>
size_t sweep(const char* data, size_t size) {
  const size_t part = size / Streams - 197 * kLine;  // so that the streams differ in cache set
  Vector sum = {};
  for (size_t at = 0; at < part; at += kLine) {
#pragma GCC unroll 8
    for (size_t stream = 0; stream < Streams; ++stream) {
      const char* line = data + stream * part + at;
      if (Ahead) __builtin_prefetch(line + Ahead, 0, 4 - Level);
      sum ^= *reinterpret_cast<const Vector*>(line);
    }
  }
  keep(sum);
  return Streams * part;
}

// `work(thread)` returns how much it did.
template <class Work>
double per_second(size_t threads, Work work) {
  std::vector<std::thread> team;
  std::vector<size_t> done(threads);
  const auto started = std::chrono::steady_clock::now();
  for (size_t i = 0; i < threads; ++i) team.emplace_back([&, i] { done[i] = work(i); });
  for (std::thread& thread : team) thread.join();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - started;
  return threads * done[0] / seconds.count();
}

double bandwidth(size_t threads) {
  const size_t share = (threads < 4 ? 512 / threads / 2 : 64) * kHugePage;
  char* data = static_cast<char*>(std::aligned_alloc(kHugePage, threads * share));
  if (!data) std::abort();
#ifdef MADV_HUGEPAGE
  madvise(data, threads * share, MADV_HUGEPAGE);
#endif
  per_second(threads, [&](size_t i) { return std::memset(data + i * share, 1, share), share; });
  double best = 0;
  for (int trial = 0; trial < 3; ++trial) {
    for (auto way : {sweep<1, 2048, 1>, sweep<1, 4096, 2>, sweep<2, 2048, 2>, sweep<4, 0, 1>,
                     sweep<4, 1024, 1>, sweep<8, 512, 1>}) {
      const auto read = [&](size_t i) { return way(data + i * share, share); };
      best = std::max(best, per_second(threads, read));
    }
  }
  std::free(data);
  return best;
}

double arithmetic(size_t threads) {
  const auto work = [](size_t) { return multiply(), kPasses * kSums * kWidth; };
  double best = 0;
  for (int trial = 0; trial < 6; ++trial) best = std::max(best, per_second(threads, work));
  return best;
}

}  // namespace

int main(int count, char** arguments) {
  const int threads = count == 2 ? std::atoi(arguments[1]) : 0;
  if (threads < 1) return std::fputs("Usage: limits THREADS\n", stderr), 2;
  const double bytes = bandwidth(threads);
  std::printf("%.0f %.0f\n", bytes, arithmetic(threads));
}
