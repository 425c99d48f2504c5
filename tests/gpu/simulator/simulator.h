/* NVIDIA's libraries with kernels that do nothing. README.md says what that can show.

   The library defines only the functions whose answers matter. build.py adds all the others
   that TensorFlow looks up, as functions that succeed and do nothing. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_GPUS 16
#define GPU_BYTES (16ULL << 30)
/* Larger copies are counted but skipped, so that a large model takes none of the host's memory. */
#define MAX_COPY_BYTES (1 << 20)

/* What the host has asked of the GPUs. `Counts` in state.py has the same fields. */
struct counts {
  int64_t launches;
  int64_t modules;
  int64_t syncs;
  int64_t copies_to_gpu, bytes_to_gpu;
  int64_t copies_to_host, bytes_to_host;
  int64_t peer_copies, peer_bytes;
  int64_t collectives, collective_bytes;
  int64_t rnn_calls, rnn_calls_in_float16;
};

/* `State` in state.py has the same fields, and describes them. */
struct state {
  struct counts counts;
  int64_t bytes_allocated[MAX_GPUS];
  bool has_context[MAX_GPUS];
};

extern struct state simulator_state;

#define COUNT(field, amount) \
  __atomic_fetch_add(&simulator_state.counts.field, (amount), __ATOMIC_RELAXED)

/* Defines a function whose first argument receives a handle that nothing looks into. */
#define RETURNS_HANDLE(name)                     \
  int name##_impl(void **handle) __asm__(#name); \
  int name##_impl(void **handle) {               \
    *handle = new_handle();                      \
    return 0;                                    \
  }

/* Defines a function that stands for a kernel. */
#define LAUNCHES(name)                  \
  int name##_impl(void) __asm__(#name); \
  int name##_impl(void) {               \
    COUNT(launches, 1);                 \
    return 0;                           \
  }

/* Defines a function that describes an error. */
#define RETURNS_TEXT(name)                      \
  const char *name##_impl(void) __asm__(#name); \
  const char *name##_impl(void) { return "simulated error"; }

/* The settings, which come from the environment. */
int gpu_count(void);
int capability(void); /* 75 for 7.5. */
int cudnn_version(void);
bool has_fault(const char *name);

int current_gpu(void);
int gpu_of_pointer(const void *pointer); /* -1 for the host's memory. */
void *new_handle(void);
void copy_if_small(void *target, const void *source, size_t bytes);
