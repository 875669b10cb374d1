// Stands in for libcudart. Its functions that are not defined here do nothing, and succeed: see ../build.py.
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "card.h"

long synchronizations;  // Read by counters.py.
static __thread cudaError_t last_error;

static cudaError_t fail(cudaError_t error) { return last_error = error; }

// Errors

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorNotSupported: return "the simulated GPU runs no compiled kernel and no graph; add a stand-in";
    default: return "invalid argument";
  }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// build.py gives this body to every function that launches a kernel or captures a graph.
cudaError_t refuse_launch(void) {
  fprintf(stderr, "error: %s\n", cudaGetErrorString(cudaErrorNotSupported));
  return fail(cudaErrorNotSupported);
}

// Devices

cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDA_RELEASE, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDA_RELEASE, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) { return (*count = device_count()) ? cudaSuccess : fail(cudaErrorNoDevice); }
cudaError_t cudaGetDevice(int *device) { return *device = current_device, cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { return *can = 0, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  if (card_of(device) < 0) return fail(cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  if (card_of(device) < 0) return fail(cudaErrorInvalidDevice);
  *properties = (struct cudaDeviceProp){
      .name = CARD_NAME,
      .uuid.bytes[15] = card_of(device),
      .pciBusID = card_of(device),
      .major = 9,
      .minor = 0,
      .totalGlobalMem = card_bytes(),
      .l2CacheSize = 50 << 20,
      .multiProcessorCount = 132,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = 227 << 10,
      .sharedMemPerMultiprocessor = 228 << 10,
      .unifiedAddressing = 1,
  };
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  struct cudaDeviceProp properties;
  if (cudaGetDeviceProperties(&properties, device)) return last_error;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = properties.major; break;
    case cudaDevAttrMultiProcessorCount: *value = properties.multiProcessorCount; break;
    case cudaDevAttrWarpSize: *value = properties.warpSize; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = properties.maxThreadsPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = properties.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = properties.sharedMemPerBlockOptin; break;
    case cudaDevAttrHostRegisterSupported: *value = 1; break;
    default: *value = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int length, int device) {
  snprintf(id, length, "0000:%02x:00.0", card_of(device));
  return cudaSuccess;
}

// Device memory

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) {
  *total = card_bytes();
  *unused = *total - card_bytes_used(card_of(current_device));
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t size) {
  Block block;
  *address = NULL;
  if (!size) return cudaSuccess;
  if (!device_count()) return fail(cudaErrorNoDevice);
  if (!block_create(&block, card_of(current_device), size)) return fail(cudaErrorMemoryAllocation);
  *address = block_map(&block, NULL);
  poison(*address, size);
  range_add((Range){ALLOCATED, *address, block.size, current_device, block});
  return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
  if (!address) return cudaSuccess;
  finish_copies();
  Range range = range_remove(address);
  if (range.kind != ALLOCATED) return fail(cudaErrorInvalidValue);
  munmap(range.start, range.size);
  block_destroy(&range.block);
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *address) {
  Range range = range_find(address);
  if (range.kind != ALLOCATED) return fail(cudaErrorInvalidValue);
  memset(handle, 0, sizeof *handle);
  memcpy(handle, &range.block, sizeof(Block));
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void **address, cudaIpcMemHandle_t handle, unsigned flags) {
  Block block;
  memcpy(&block, &handle, sizeof block);
  // CUDA refuses a handle in the process that made it.
  if (block.pid == getpid() || !(*address = block_map(&block, NULL))) return fail(cudaErrorInvalidValue);
  range_add((Range){IMPORTED, *address, block.size, current_device, block});
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void *address) {
  Range range = range_remove(address);
  if (range.kind != IMPORTED) return fail(cudaErrorInvalidValue);
  munmap(range.start, range.size);
  return cudaSuccess;
}

// Pinned memory

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
  size += !size;
  *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  range_add((Range){PINNED, *address, size, current_device});
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void **address, size_t size) { return cudaHostAlloc(address, size, 0); }

cudaError_t cudaFreeHost(void *address) {
  if (!address) return cudaSuccess;
  finish_copies();
  Range range = range_remove(address);
  if (range.kind != PINNED) return fail(cudaErrorInvalidValue);
  munmap(range.start, range.size);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void *address, size_t size, unsigned flags) {
  if (!address || !size) return fail(cudaErrorInvalidValue);
  if (range_find(address).kind != UNKNOWN) return fail(cudaErrorHostMemoryAlreadyRegistered);
  range_add((Range){REGISTERED, address, size, current_device});
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *address) {
  finish_copies();
  return range_remove(address).kind == REGISTERED ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned flags) {
  *on_device = on_host;
  return cudaSuccess;
}

bool is_pinned(const void *address) {
  Kind kind = range_find(address).kind;
  return kind == PINNED || kind == REGISTERED;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
  Range range = range_find(address);
  *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = range.device};
  if (range.kind == UNKNOWN) return cudaSuccess;
  attributes->type = is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  attributes->devicePointer = (void *)address;
  attributes->hostPointer = is_pinned(address) ? (void *)address : NULL;
  return cudaSuccess;
}

// Copies

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
  if (kind != cudaMemcpyDeviceToDevice) finish_copies();
  if (range_find(source).block.size && !range_find(target).block.size) note_copy_to_host(size);
  memmove(target, source, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind, cudaStream_t s) {
  return cudaMemcpy(target, source, size, kind);
}

cudaError_t cudaMemset(void *target, int value, size_t size) { return memset(target, value, size), cudaSuccess; }
cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t s) { return cudaMemset(target, value, size); }

// Streams and events. Work is done as it is queued, so a stream is only a name, and an event only a time.

static cudaError_t synchronize(void) {
  __sync_fetch_and_add(&synchronizations, 1);
  finish_copies();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) { return synchronize(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronize(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return synchronize(); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return finish_copies(), cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t event) { return finish_copies(), cudaSuccess; }

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return *stream = malloc(1), cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int p) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) { return *priority = 0, cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -5, cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
  finish_copies();
  function(argument);
  return cudaSuccess;
}

struct CUevent_st {
  double milliseconds;
};

cudaError_t cudaEventCreate(cudaEvent_t *event) { return *event = calloc(1, sizeof **event), cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return cudaEventCreate(event); }
cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t s, unsigned flags) { return cudaEventRecord(event, s); }

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = end->milliseconds - start->milliseconds;
  return cudaSuccess;
}

// The way to the driver

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
  char revised[128];
  snprintf(revised, sizeof revised, "%s_v2", name);
  if (!(*function = dlsym(RTLD_DEFAULT, revised))) *function = dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *result) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDA_RELEASE, flags, result);
}
