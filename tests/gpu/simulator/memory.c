/* The GPUs' memory, and copies to, from and between them.

   Each GPU has a span of the host's address space, which takes real memory only where it is
   written. Addresses are never used twice: TensorFlow's allocator keeps what it has taken. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "simulator.h"

#define SPAN (16 * GPU_BYTES)
#define GRANULE (2ULL << 20)
#define MAX_CONSTANT_BYTES (16ULL << 20) /* TensorFlow folds none above 10 MB. */

static char *base;

static size_t round_up(size_t bytes) { return (bytes + GRANULE - 1) / GRANULE * GRANULE; }

__attribute__((constructor)) static void reserve_addresses(void) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void *start = mmap(NULL, MAX_GPUS * SPAN + GRANULE, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) {
    perror("The simulated GPUs cannot reserve their address space");
    abort();
  }
  base = (char *)round_up((size_t)start);
}

int gpu_of_pointer(const void *pointer) {
  const char *address = pointer;
  return base <= address && address < base + MAX_GPUS * SPAN ? (address - base) / SPAN : -1;
}

static CUdeviceptr next_addresses(size_t bytes) {
  static size_t used[MAX_GPUS];
  int gpu = current_gpu();
  size_t offset = __atomic_fetch_add(&used[gpu], round_up(bytes), __ATOMIC_RELAXED);
  return (CUdeviceptr)(base + gpu * SPAN + offset);
}

static void count_allocation(size_t bytes) {
  __atomic_fetch_add(&simulator_state.bytes_allocated[current_gpu()], bytes, __ATOMIC_RELAXED);
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice gpu) {
  *bytes = GPU_BYTES;
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  *free = *total = GPU_BYTES;
  return CUDA_SUCCESS;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return (int)cuMemGetInfo(free, total); }

/* Allocation at one go. */

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t bytes) {
  count_allocation(bytes);
  *pointer = next_addresses(bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t bytes, unsigned flags) {
  return cuMemAlloc(pointer, bytes);
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
  return (int)cuMemAlloc((CUdeviceptr *)pointer, bytes);
}

/* Allocation in two parts: addresses, and memory that is mapped to them. */

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags) {
  *bytes = GRANULE;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t bytes, size_t alignment,
                             CUdeviceptr wanted, unsigned long long flags) {
  *pointer = next_addresses(bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  count_allocation(bytes);
  *handle = (CUmemGenericAllocationHandle)new_handle();
  return CUDA_SUCCESS;
}

RETURNS_HANDLE(cuMemRetainAllocationHandle)
RETURNS_HANDLE(cuDeviceGetDefaultMemPool)

/* A compiled program's constants, whose size is not known here. */
CUresult cuModuleGetGlobal(CUdeviceptr *pointer, size_t *bytes, CUmodule module, const char *name) {
  if (pointer) *pointer = next_addresses(MAX_CONSTANT_BYTES);
  if (bytes) *bytes = MAX_CONSTANT_BYTES;
  return CUDA_SUCCESS;
}

/* Pinned memory of the host. */

CUresult cuMemHostAlloc(void **pointer, size_t bytes, unsigned flags) {
  return posix_memalign(pointer, 4096, bytes) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *pointer) {
  free(pointer);
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *on_gpu, void *on_host, unsigned flags) {
  *on_gpu = (CUdeviceptr)on_host;
  return CUDA_SUCCESS;
}

/* Questions about a pointer. */

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *bytes, CUdeviceptr pointer) {
  if (start) *start = (CUdeviceptr)(base + gpu_of_pointer((void *)pointer) * SPAN);
  if (bytes) *bytes = SPAN;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute which, CUdeviceptr pointer) {
  int gpu = gpu_of_pointer((void *)pointer);
  switch (which) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return cuDevicePrimaryCtxRetain(answer, gpu < 0 ? current_gpu() : gpu);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *(int *)answer = gpu < 0 ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)answer = gpu < 0 ? 0 : gpu; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
    case CU_POINTER_ATTRIBUTE_HOST_POINTER: *(CUdeviceptr *)answer = pointer; break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(int *)answer = false; break;
    default: break;
  }
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **answers,
                                CUdeviceptr pointer) {
  for (unsigned i = 0; i < count; i++) cuPointerGetAttribute(answers[i], which[i], pointer);
  return CUDA_SUCCESS;
}

/* Copies, which are done at once. */

void copy_if_small(void *target, const void *source, size_t bytes) {
  if (bytes <= MAX_COPY_BYTES) memmove(target, source, bytes);
}

static int copy(void *target, const void *source, size_t bytes) {
  int to = gpu_of_pointer(target), from = gpu_of_pointer(source);
  if (from < 0 && to >= 0) {
    COUNT(copies_to_gpu, 1);
    COUNT(bytes_to_gpu, bytes);
  } else if (from >= 0 && to < 0) {
    COUNT(copies_to_host, 1);
    COUNT(bytes_to_host, bytes);
    /* No kernel has computed it: a loss or a count reads as 0, and an assertion holds. */
    if (bytes <= 4) {
      memset(target, bytes == 1, bytes);
      return 0;
    }
  } else if (from != to) {
    COUNT(peer_copies, 1);
    COUNT(peer_bytes, bytes);
    if (has_fault("peer_copies_are_lost")) return 0;
  }
  copy_if_small(target, source, bytes);
  return 0;
}

/* These differ only in the types of their first arguments, and in what follows them. */
#define COPIES(name) \
  int name##_impl(void *, const void *, size_t) __asm__(#name) __attribute__((alias("copy")));

COPIES(cuMemcpyHtoD_v2)
COPIES(cuMemcpyHtoDAsync_v2)
COPIES(cuMemcpyDtoH_v2)
COPIES(cuMemcpyDtoHAsync_v2)
COPIES(cuMemcpyDtoDAsync_v2)
COPIES(cudaMemcpyAsync)

CUresult cuMemcpyPeerAsync(CUdeviceptr target, CUcontext to, CUdeviceptr source, CUcontext from,
                           size_t bytes, CUstream stream) {
  return copy((void *)target, (void *)source, bytes);
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t count, CUstream stream) {
  if (count <= MAX_COPY_BYTES) memset((void *)target, value, count);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr target, unsigned value, size_t count, CUstream stream) {
  if (count * sizeof value > MAX_COPY_BYTES) return CUDA_SUCCESS;
  for (size_t i = 0; i < count; i++) ((unsigned *)target)[i] = value;
  return CUDA_SUCCESS;
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t count, cudaStream_t stream) {
  return (int)cuMemsetD8Async((CUdeviceptr)target, value, count, stream);
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr target, cuuint64_t value,
                              unsigned flags) {
  *(cuuint64_t *)target = value;
  return CUDA_SUCCESS;
}
