/* As much of the CUDA driver as Triton's launcher calls. It runs nothing, and keeps the last launch. */
#include <cuda.h>
#include <string.h>

unsigned long long launched[4];  /* programs, threads, stream, function */
int parameter_sizes[16];         /* set by the test, and ended by a 0 */
char parameters[128];            /* packed, with no padding */

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **values, void **extra) {
    launched[0] = config->gridDimX * config->gridDimY * config->gridDimZ;
    launched[1] = config->blockDimX;
    launched[2] = (unsigned long long)config->hStream;
    launched[3] = (unsigned long long)function;
    for (int k = 0, at = 0; parameter_sizes[k]; at += parameter_sizes[k++])
        memcpy(parameters + at, values[k], parameter_sizes[k]);
    return CUDA_SUCCESS;
}

#define GIVES(pointer, value) { *(pointer) = (value); return CUDA_SUCCESS; }
#define REFUSES { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuCtxGetCurrent(CUcontext *context) GIVES(context, (CUcontext)1)
CUresult cuCtxGetDevice(CUdevice *device) GIVES(device, 1)
CUresult cuDeviceGet(CUdevice *device, int index) GIVES(device, index)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) GIVES(value, 49152)
CUresult cuDriverGetVersion(int *version) GIVES(version, CUDA_VERSION)
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function) GIVES(value, 1024)
CUresult cuGetErrorString(CUresult error, const char **text) GIVES(text, "not part of the stand-in")
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) GIVES(function, (CUfunction)77)
CUresult cuModuleLoadData(CUmodule *module, const void *image) GIVES(module, (CUmodule)1)
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) GIVES(status, CU_STREAM_CAPTURE_STATUS_NONE)

CUresult cuCtxGetLimit(size_t *value, CUlimit limit) REFUSES
CUresult cuCtxSetCurrent(CUcontext context) REFUSES
CUresult cuCtxSetLimit(CUlimit limit, size_t value) REFUSES
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) REFUSES
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) REFUSES
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) REFUSES
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute name, CUdeviceptr pointer) REFUSES
