// Stands in for libnvidia-ml, by which torch, Ray and vLLM find the cards without starting CUDA.
// NVIDIA's wheels have no header for it. A handle is the card's number plus one.
#include <stdio.h>
#include <stdlib.h>

#include "card.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3 };
typedef size_t Handle;
typedef struct {
  unsigned long long total, free, used;
} Memory;

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int error) { return "not supported by the simulated GPU"; }
int nvmlSystemGetDriverVersion(char *text, unsigned length) { return snprintf(text, length, "580.95.05"), SUCCESS; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = CUDA_RELEASE, SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = card_count(), SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned card, Handle *handle) {
  *handle = card + 1;
  return card < card_count() ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, Handle *handle) {
  unsigned card;
  return sscanf(id, "%*x:%x", &card) == 1 ? nvmlDeviceGetHandleByIndex_v2(card, handle) : INVALID_ARGUMENT;
}

int nvmlDeviceGetIndex(Handle handle, unsigned *card) { return *card = handle - 1, SUCCESS; }
int nvmlDeviceGetName(Handle handle, char *name, unsigned length) { return snprintf(name, length, CARD_NAME), SUCCESS; }
int nvmlDeviceGetCudaComputeCapability(Handle handle, int *major, int *minor) { return *major = 9, *minor = 0, SUCCESS; }

int nvmlDeviceGetUUID(Handle handle, char *uuid, unsigned length) {
  snprintf(uuid, length, "GPU-00000000-0000-0000-0000-%012zx", handle - 1);
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Handle handle, Memory *memory) {
  size_t used = card_bytes_used(handle - 1);
  *memory = (Memory){card_bytes(), card_bytes() - used, used};
  return SUCCESS;
}

// torch requires that these exist.
int nvmlDeviceGetComputeRunningProcesses(Handle handle, unsigned *count, void *found) { return *count = 0, SUCCESS; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return SUCCESS; }  // The caller's "no fabric" stands.
