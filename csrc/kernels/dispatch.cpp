// Which kernel sets this processor runs. The build defines TENUTO_HAS_<set> for those that it has.
#include "kernels/kernels.h"

#if defined __x86_64__
#include <cpuid.h>
#elif defined __aarch64__ && defined __linux__
#include <sys/auxv.h>
#endif

namespace tenuto {
namespace {

#if defined _MSC_VER
// It has no kernel sets.
#elif defined __x86_64__
// For the features that not every compiler knows by name.
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  Cpuid(int leaf, int subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

[[maybe_unused]] bool runs_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         Cpuid(1, 0).ecx & bit_F16C;
}

[[maybe_unused]] bool runs_avxvnni() { return runs_avx2() && Cpuid(7, 1).eax & 1 << 4; }

[[maybe_unused]] bool runs_avx512() {
  return runs_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}

[[maybe_unused]] bool runs_avx512vnni() {
  return runs_avx512() && __builtin_cpu_supports("avx512vnni");
}
#elif defined __aarch64__ && defined __linux__
bool runs_neon() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
[[maybe_unused]] bool runs_i8mm() { return runs_neon() && getauxval(AT_HWCAP2) & 1 << 13; }
#elif defined __aarch64__ && defined __APPLE__
bool runs_neon() { return true; }
#elif defined __aarch64__
bool runs_neon() { return false; }
#endif

}  // namespace

#define TENUTO_DECLARE(set)        \
  namespace set {                  \
  extern const KernelSet kKernels; \
  }
TENUTO_DECLARE(avx512vnni)
TENUTO_DECLARE(avx512)
TENUTO_DECLARE(avxvnni)
TENUTO_DECLARE(avx2)
TENUTO_DECLARE(i8mm)
TENUTO_DECLARE(neon)
TENUTO_DECLARE(portable)

const Format* KernelSet::format(Type type) const {
  for (int i = 0; i < format_count; i++)
    if (formats[i].type == type) return &formats[i];
  return nullptr;
}

std::vector<const KernelSet*> usable_kernel_sets() {
  std::vector<const KernelSet*> sets;
#ifdef TENUTO_HAS_avx512vnni
  if (runs_avx512vnni()) sets.push_back(&avx512vnni::kKernels);
#endif
#ifdef TENUTO_HAS_avx512
  if (runs_avx512()) sets.push_back(&avx512::kKernels);
#endif
#ifdef TENUTO_HAS_avxvnni
  if (runs_avxvnni()) sets.push_back(&avxvnni::kKernels);
#endif
#ifdef TENUTO_HAS_avx2
  if (runs_avx2()) sets.push_back(&avx2::kKernels);
#endif
#ifdef TENUTO_HAS_i8mm
  if (runs_i8mm()) sets.push_back(&i8mm::kKernels);
#endif
#ifdef TENUTO_HAS_neon
  if (runs_neon()) sets.push_back(&neon::kKernels);
#endif
#ifdef TENUTO_HAS_portable
  sets.push_back(&portable::kKernels);
#endif
  return sets;
}

}  // namespace tenuto
