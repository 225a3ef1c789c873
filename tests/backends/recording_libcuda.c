// Stands in for NVIDIA's driver under Triton's real launcher, and keeps each launch's arguments.
#include <stdint.h>
#include <string.h>

#include "cuda.h"

int argument_count, argument_sizes[64], encodings;  // the first two are the caller's to set
unsigned char launched[4096];

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **arguments, void **x) {
  unsigned shape[] = {config->gridDimX, config->blockDimX, config->sharedMemBytes, config->numAttrs,
                      (uintptr_t)config->hStream};
  unsigned char *end = (unsigned char *)memcpy(launched, shape, sizeof shape) + sizeof shape;
  for (int i = 0; i < argument_count; end += argument_sizes[i++])
    memcpy(end, arguments[i], argument_sizes[i]);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
    const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *block,
    const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
    CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  uint64_t words[16] = {(uint64_t)address, 0, type, swizzle, fill};
  for (int i = 0; i < rank; i++) {
    words[5 + 3 * i] = shape[i];
    words[6 + 3 * i] = block[i];
    words[7 + 3 * i] = i ? strides[i - 1] : 0;
  }
  memcpy(map, words, sizeof words);
  encodings++;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *result, CUpointer_attribute which, CUdeviceptr pointer) {
  *(CUdeviceptr *)result = pointer;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)1;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
  *version = 13000;
  return CUDA_SUCCESS;
}
