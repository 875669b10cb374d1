// Stands in for libcuda: contexts, and the virtual memory that expandable segments and vLLM's sleep mode use.
// Its functions that are not defined here fail as not supported: see ../build.py.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "card.h"

static char primary_context;

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_RELEASE, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = device_count(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = current_device, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (CUcontext)&primary_context, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return cuCtxGetCurrent(context); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

// The driver and the runtime number their attributes and errors alike.
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  return (CUresult)cudaDeviceGetAttribute(value, (enum cudaDeviceAttr)attribute, device);
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = cudaGetErrorString((cudaError_t)error);
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *result) {
  return (CUresult)cudaGetDriverEntryPointByVersion(name, function, version, flags, (void *)result);
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
  *bytes = 2 << 20;
  return CUDA_SUCCESS;
}

// Touching an address that is reserved and not mapped ends the process, as it would end the CUDA context.
static void *reserve(void *address, size_t size) {
  return mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1, 0);
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  *address = (CUdeviceptr)reserve(NULL, size);
  return (void *)*address == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) { return munmap((void *)address, size), CUDA_SUCCESS; }

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
  Block block;
  if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_SUPPORTED;
  if (!block_create(&block, card_of(properties->location.id), size)) return CUDA_ERROR_OUT_OF_MEMORY;
  Block *kept = malloc(sizeof block);
  *kept = block;
  *handle = (CUmemGenericAllocationHandle)kept;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  block_destroy((Block *)handle);
  free((Block *)handle);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  Block *block = (Block *)handle;
  if (offset || size != block->size || !block_map(block, (void *)address)) return CUDA_ERROR_INVALID_VALUE;
  poison((void *)address, size);
  range_add((Range){MAPPED, (char *)address, size, current_device, *block});
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  for (CUdeviceptr next = address; next < address + size;) {
    Range range = range_remove((void *)next);
    if (range.kind != MAPPED) return CUDA_ERROR_INVALID_VALUE;
    reserve(range.start, range.size);
    next += range.size;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
  return CUDA_SUCCESS;
}
