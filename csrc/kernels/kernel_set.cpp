// Compiled once for each instruction set, with TENUTO_ISA as its name.
#include "kernels/attention.h"
#include "kernels/kernels.h"
#include "kernels/recurrent.h"
#include "kernels/rows.h"

#ifdef TENUTO_PRODUCTS
#include "kernels/matmul.h"
#include "kernels/widened.h"
#endif

#define TENUTO_QUOTE(name) #name
#define TENUTO_NAME(macro) TENUTO_QUOTE(macro)

namespace tenuto::TENUTO_ISA {

#ifdef TENUTO_PRODUCTS
constexpr Format kFormats[] = {
    tuned<Q4_0>,    tuned<Q4_1>,   tuned<Q5_0>,  tuned<Q5_1>,    tuned<Q8_0>,   tuned<Q2_K>,
    tuned<Q3_K>,    tuned<Q4_K>,   tuned<Q5_K>,  tuned<Q6_K>,    tuned<IQ4_NL>, tuned<IQ4_XS>,
    tuned<MXFP4>,   tuned<NVFP4>,  tuned<TQ2_0>, tuned<Q1_0>,    tuned<IQ1_S>,  tuned<IQ1_M>,
    tuned<IQ2_XXS>, tuned<IQ2_XS>, tuned<IQ2_S>, tuned<IQ3_XXS>, tuned<IQ3_S>,  tuned<F32>,
    tuned<F16>,     tuned<BF16>};
constexpr int kFormatCount = sizeof kFormats / sizeof(Format);
#else
constexpr const Format* kFormats = nullptr;
constexpr int kFormatCount = 0;
#endif

extern const KernelSet kKernels{TENUTO_NAME(TENUTO_ISA),
                                kLanes,
                                kFormats,
                                kFormatCount,
                                attention_scratch_bytes,
                                attend,
                                delta_net,
                                convolve,
                                rms_norm,
                                apply_gate};

}  // namespace tenuto::TENUTO_ISA
