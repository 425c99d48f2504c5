/* cuDNN, with one engine for everything. Its workspaces have a token size. */
#include <cudnn.h>
#include <stdlib.h>
#include <string.h>

#include "simulator.h"

#define WORKSPACE_BYTES 256

RETURNS_HANDLE(cudnnCreate)
RETURNS_HANDLE(cudnnCreateActivationDescriptor)
RETURNS_HANDLE(cudnnCreateConvolutionDescriptor)
RETURNS_HANDLE(cudnnCreateDropoutDescriptor)
RETURNS_HANDLE(cudnnCreateFilterDescriptor)
RETURNS_HANDLE(cudnnCreateLRNDescriptor)
RETURNS_HANDLE(cudnnCreatePoolingDescriptor)
RETURNS_HANDLE(cudnnCreateRNNDataDescriptor)
RETURNS_HANDLE(cudnnCreateRNNDescriptor)
RETURNS_HANDLE(cudnnCreateTensorDescriptor)
RETURNS_TEXT(cudnnGetErrorString)
LAUNCHES(cudnnBackendExecute)

size_t cudnnGetVersion(void) { return cudnn_version(); }

cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int *value) {
  switch (which) {
    case MAJOR_VERSION: *value = cudnn_version() / 10000; break;
    case MINOR_VERSION: *value = cudnn_version() / 100 % 100; break;
    case PATCH_LEVEL: *value = cudnn_version() % 100; break;
  }
  return CUDNN_STATUS_SUCCESS;
}

void cudnnGetLastErrorString(char *text, size_t size) { *text = '\0'; }

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream) {
  *stream = NULL;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetTensorNdDescriptor(const cudnnTensorDescriptor_t tensor, int wanted,
                                         cudnnDataType_t *type, int *rank, int sizes[],
                                         int strides[]) {
  *type = CUDNN_DATA_FLOAT;
  *rank = wanted;
  for (int axis = 0; axis < wanted; axis++) sizes[axis] = strides[axis] = 1;
  return CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t workspace(size_t *bytes) {
  if (bytes) *bytes = WORKSPACE_BYTES;
  return CUDNN_STATUS_SUCCESS;
}

/* Convolutions go through the backend API. Its engine has no knobs and no notes. */

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *descriptor) {
  *descriptor = new_handle();
  return CUDNN_STATUS_SUCCESS;
}

static size_t size_of(cudnnBackendAttributeType_t type) {
  switch (type) {
    case CUDNN_TYPE_BACKEND_DESCRIPTOR: return 0; /* The caller has made it already. */
    case CUDNN_TYPE_BOOLEAN:
    case CUDNN_TYPE_CHAR: return 1;
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_DOUBLE:
    case CUDNN_TYPE_VOID_PTR: return 8;
    default: return 4;
  }
}

cudnnStatus_t cudnnBackendGetAttribute(const cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted,
                                       int64_t *found, void *values) {
  bool is_empty = name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES || name == CUDNN_ATTR_ENGINE_KNOB_INFO ||
                  type == CUDNN_TYPE_NUMERICAL_NOTE || type == CUDNN_TYPE_BEHAVIOR_NOTE;
  if (found) *found = !is_empty;
  if (values && wanted && !is_empty) memset(values, 0, size_of(type));
  return CUDNN_STATUS_SUCCESS;
}

/* Batch normalization. */

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t ops,
    const cudnnTensorDescriptor_t x, const cudnnTensorDescriptor_t z,
    const cudnnTensorDescriptor_t y, const cudnnTensorDescriptor_t weights,
    const cudnnActivationDescriptor_t activation, size_t *bytes) {
  return workspace(bytes);
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t ops,
    const cudnnActivationDescriptor_t activation, const cudnnTensorDescriptor_t x, size_t *bytes) {
  return workspace(bytes);
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t ops,
    const cudnnTensorDescriptor_t x, const cudnnTensorDescriptor_t y,
    const cudnnTensorDescriptor_t dy, const cudnnTensorDescriptor_t dz,
    const cudnnTensorDescriptor_t dx, const cudnnTensorDescriptor_t weights,
    const cudnnActivationDescriptor_t activation, size_t *bytes) {
  return workspace(bytes);
}

/* Recurrent layers, one layer and one direction at a time, as Keras calls them. */

struct cudnnRNNStruct {
  int inputs, units, gates;
  cudnnDataType_t type;
};

struct cudnnRNNDataStruct {
  size_t positions;
};

static size_t width_of(cudnnDataType_t type) {
  return type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2;
}

cudnnStatus_t cudnnSetRNNDataDescriptor(cudnnRNNDataDescriptor_t data, cudnnDataType_t type,
                                        cudnnRNNDataLayout_t layout, int longest, int rows,
                                        int features, const int lengths[], void *padding) {
  data->positions = (size_t)longest * rows;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(
    cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t algorithm, cudnnRNNMode_t cell,
    cudnnRNNBiasMode_t bias, cudnnDirectionMode_t direction, cudnnRNNInputMode_t input_mode,
    cudnnDataType_t type, cudnnDataType_t math_type, cudnnMathType_t math, int32_t inputs,
    int32_t units, int32_t projection, int32_t layers, cudnnDropoutDescriptor_t dropout,
    uint32_t flags) {
  *rnn = (struct cudnnRNNStruct){inputs, units, cell == CUDNN_LSTM ? 4 : 3, type};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNDescriptor_v8(
    cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t *algorithm, cudnnRNNMode_t *cell,
    cudnnRNNBiasMode_t *bias, cudnnDirectionMode_t *direction, cudnnRNNInputMode_t *input_mode,
    cudnnDataType_t *type, cudnnDataType_t *math_type, cudnnMathType_t *math, int32_t *inputs,
    int32_t *units, int32_t *projection, int32_t *layers, cudnnDropoutDescriptor_t *dropout,
    uint32_t *flags) {
  if (units) *units = rnn->units;
  if (projection) *projection = rnn->units;
  return CUDNN_STATUS_SUCCESS;
}

/* TensorFlow checks this size against the weights that it is given. Each gate has two biases. */
cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                         size_t *bytes) {
  *bytes = width_of(rnn->type) * rnn->gates * rnn->units * (rnn->inputs + rnn->units + 2);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, int32_t layer,
                                      size_t bytes, const void *weights, int32_t part,
                                      cudnnTensorDescriptor_t matrix, void **matrix_address,
                                      cudnnTensorDescriptor_t bias, void **bias_address) {
  if (matrix_address) *matrix_address = NULL;
  if (bias_address) *bias_address = NULL;
  return CUDNN_STATUS_SUCCESS;
}

/* The reserve holds the least that a backward pass needs: each position's gates and its state. */
cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                        cudnnForwardMode_t mode, cudnnRNNDataDescriptor_t x,
                                        size_t *work_bytes, size_t *reserve_bytes) {
  size_t reserve = width_of(rnn->type) * (rnn->gates + 1) * rnn->units * x->positions;
  if (reserve_bytes) *reserve_bytes = mode == CUDNN_FWD_MODE_TRAINING ? reserve : 0;
  return workspace(work_bytes);
}

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t handle, size_t *bytes) {
  return workspace(bytes);
}

int rnn_forward(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn) __asm__("cudnnRNNForward");
int rnn_forward(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn) {
  COUNT(launches, 1);
  COUNT(rnn_calls, 1);
  COUNT(rnn_calls_in_float16, rnn->type == CUDNN_DATA_HALF);
  return CUDNN_STATUS_SUCCESS;
}
