/* The GPUs, which resemble an A100 with 16 GiB, and their contexts. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <nvml.h>
#include <stdio.h>
#include <string.h>

#include "simulator.h"

#define NAME "Simulated GPU"
#define VERSION 12090

static int attribute(CUdevice_attribute which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return capability() / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return capability() % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 108;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return 163 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 164 << 10;
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return 1 << 10;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 40 << 20;
    case CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT: return 512;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1410000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 1593000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: return 1;
    default: return 0;
  }
}

/* The driver's API. */

CUresult cuDriverGetVersion(int *version) {
  *version = VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  *count = gpu_count();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *gpu, int index) {
  *gpu = index;
  return index < gpu_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice gpu) {
  snprintf(name, size, NAME);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice gpu) {
  memset(uuid, gpu + 1, sizeof *uuid);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice gpu) {
  snprintf(id, size, "0000:%02x:00.0", 0xe0 + gpu);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice gpu) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice gpu, CUdevice peer) {
  *can = gpu != peer;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = "simulated error";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) { return cuGetErrorString(error, name); }

/* Contexts. Each GPU has one, whose handle is its index plus 1. Each thread has a stack of them. */

static __thread CUcontext contexts[64];
static __thread int top;

static CUcontext open_context(int gpu) {
  simulator_state.has_context[gpu] = true;
  return (CUcontext)(intptr_t)(gpu + 1);
}

int current_gpu(void) { return contexts[top] ? (intptr_t)contexts[top] - 1 : 0; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice gpu) {
  *context = open_context(gpu);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = simulator_state.has_context[gpu];
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  contexts[top] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = contexts[top];
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts[++top] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  if (context) *context = contexts[top];
  if (top) top--;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *gpu) {
  *gpu = current_gpu();
  return CUDA_SUCCESS;
}

/* The runtime's API. Its attributes and errors have the driver's numbers. */

cudaError_t cudaDriverGetVersion(int *version) { return (int)cuDriverGetVersion(version); }
cudaError_t cudaRuntimeGetVersion(int *version) { return (int)cuDriverGetVersion(version); }
cudaError_t cudaGetDeviceCount(int *count) { return (int)cuDeviceGetCount(count); }
cudaError_t cudaGetDevice(int *gpu) { return (int)cuCtxGetDevice(gpu); }

/* Since CUDA 12 this call makes the GPU's context. */
cudaError_t cudaSetDevice(int gpu) { return (int)cuCtxSetCurrent(open_context(gpu)); }

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int gpu) {
  return (int)cuDeviceGetAttribute(value, (int)which, gpu);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int gpu) {
#define OF(which) attribute(CU_DEVICE_ATTRIBUTE_##which)
  *properties = (struct cudaDeviceProp){
      .name = NAME,
      .totalGlobalMem = GPU_BYTES,
      .major = OF(COMPUTE_CAPABILITY_MAJOR),
      .minor = OF(COMPUTE_CAPABILITY_MINOR),
      .multiProcessorCount = OF(MULTIPROCESSOR_COUNT),
      .warpSize = OF(WARP_SIZE),
      .maxThreadsPerBlock = OF(MAX_THREADS_PER_BLOCK),
      .maxThreadsPerMultiProcessor = OF(MAX_THREADS_PER_MULTIPROCESSOR),
      .maxThreadsDim = {OF(MAX_BLOCK_DIM_X), OF(MAX_BLOCK_DIM_Y), OF(MAX_BLOCK_DIM_Z)},
      .maxGridSize = {OF(MAX_GRID_DIM_X), OF(MAX_GRID_DIM_Y), OF(MAX_GRID_DIM_Z)},
      .regsPerBlock = OF(MAX_REGISTERS_PER_BLOCK),
      .regsPerMultiprocessor = OF(MAX_REGISTERS_PER_MULTIPROCESSOR),
      .sharedMemPerBlock = OF(MAX_SHARED_MEMORY_PER_BLOCK),
      .sharedMemPerBlockOptin = OF(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .sharedMemPerMultiprocessor = OF(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .l2CacheSize = OF(L2_CACHE_SIZE),
      .clockRate = OF(CLOCK_RATE),
      .memoryClockRate = OF(MEMORY_CLOCK_RATE),
      .memoryBusWidth = OF(GLOBAL_MEMORY_BUS_WIDTH),
  };
#undef OF
  return cudaSuccess;
}

RETURNS_TEXT(cudaGetErrorName)
RETURNS_TEXT(cudaGetErrorString)

/* NVML knows the driver's version. To all else it answers "not supported", as under WSL2. */

nvmlReturn_t nvmlInit(void) { return NVML_SUCCESS; }
nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return NVML_SUCCESS; }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size) {
  snprintf(version, size, "575.57.08");
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *gpu) {
  return NVML_ERROR_NOT_SUPPORTED;
}

RETURNS_TEXT(nvmlErrorString)
