/* cuBLAS and cuBLASLt, with one algorithm that needs no workspace.

   Their headers are C++, so the types here are plain ones of the same size. */
#include <string.h>

#include "simulator.h"

#define HEURISTIC_RESULT_BYTES 96 /* sizeof(cublasLtMatmulHeuristicResult_t) */

RETURNS_HANDLE(cublasCreate_v2)
RETURNS_HANDLE(cublasLtCreate)
RETURNS_HANDLE(cublasLtMatmulDescCreate)
RETURNS_HANDLE(cublasLtMatmulPreferenceCreate)
RETURNS_HANDLE(cublasLtMatrixLayoutCreate)
RETURNS_TEXT(cublasGetStatusString)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasGemmStridedBatchedEx)

int cublasGetVersion_v2(void *handle, int *version) {
  *version = 120901;
  return 0;
}

int cublasGetMathMode(void *handle, int *mode) {
  *mode = 0;
  return 0;
}

int cublasGetPointerMode_v2(void *handle, int *mode) { return cublasGetMathMode(handle, mode); }

int cublasGetStream_v2(void *handle, void **stream) {
  *stream = NULL;
  return 0;
}

int cublasLtMatmulDescGetAttribute(void *descriptor, int which, void *value, size_t bytes,
                                   size_t *written) {
  memset(value, 0, bytes);
  if (written) *written = bytes;
  return 0;
}

int cublasLtMatrixLayoutGetAttribute(void *layout, int which, void *value, size_t bytes,
                                     size_t *written) {
  return cublasLtMatmulDescGetAttribute(layout, which, value, bytes, written);
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *results,
                                   int *found) {
  memset(results, 0, HEURISTIC_RESULT_BYTES);
  *found = 1;
  return 0;
}
