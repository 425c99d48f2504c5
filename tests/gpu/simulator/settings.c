/* The settings and the state that all parts share. */
#include <stdlib.h>
#include <string.h>

#include "simulator.h"

struct state simulator_state;

static int number(const char *variable, int fallback) {
  const char *text = getenv(variable);
  return text ? atoi(text) : fallback;
}

int gpu_count(void) { return number("SIMULATED_GPUS", 2); }
int capability(void) { return number("SIMULATED_CAPABILITY", 80); }
int cudnn_version(void) { return number("SIMULATED_CUDNN", 91002); }

/* Read at each call, so that a test can start a fault in the middle of a run. */
bool has_fault(const char *name) {
  const char *fault = getenv("SIMULATED_FAULT");
  return fault && strcmp(fault, name) == 0;
}

void *new_handle(void) { return calloc(1, 256); }
