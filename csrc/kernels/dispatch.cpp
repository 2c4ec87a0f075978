#include "kernels/kernels.h"

namespace tenuto {

namespace portable {
extern const KernelSet kKernels;
}
namespace avx2 {
extern const KernelSet kKernels;
}
namespace avx512 {
extern const KernelSet kKernels;
}

const Format* KernelSet::format(Type type) const {
  for (int i = 0; i < format_count; i++)
    if (formats[i].type == type) return &formats[i];
  return nullptr;
}

std::vector<const KernelSet*> usable_kernel_sets() {
  std::vector<const KernelSet*> sets;
#ifdef __x86_64__
  // F16C is older than AVX2 on every make, and not every compiler can ask for it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
      sets.push_back(&avx512::kKernels);
    sets.push_back(&avx2::kKernels);
  }
#endif
  sets.push_back(&portable::kKernels);
  return sets;
}

}  // namespace tenuto
