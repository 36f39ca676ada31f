/* Stands in for libcuda.so. */

#include <dlfcn.h>

#include "stand_in.h"

int cuGetProcAddress(const char *name, void **function) {
  *function = dlsym(dlopen("libcuda.so", RTLD_NOW | RTLD_NOLOAD), name);
  return *function ? 0 : NOT_SUPPORTED;
}
int cuGetErrorName(int error, const char **name) { *name = "CUDA_ERROR_NOT_SUPPORTED"; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "refused by the stand-in"; return 0; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }

SAME_AS(count_gpus, cuDeviceGetCount)
SAME_AS(get_gpu, cuDeviceGet)
SAME_AS(get_name, cuDeviceGetName)
SAME_AS(get_uuid, cuDeviceGetUuid)
SAME_AS(get_attribute, cuDeviceGetAttribute)
SAME_AS(make_handle, cuStreamCreate)
SAME_AS(make_handle, cuEventCreate)
SAME_AS(make_handle, cuMemPoolCreate)
SAME_AS(retain_context, cuDevicePrimaryCtxRetain)
SAME_AS(set_context, cuCtxSetCurrent)
SAME_AS(push_context, cuCtxPushCurrent)
SAME_AS(pop_context, cuCtxPopCurrent)
SAME_AS(load_module, cuModuleLoadDataEx)
SAME_AS(get_function, cuModuleGetFunction)
SAME_AS(launch, cuLaunchKernel)
SAME_AS(record_event, cuEventRecord)
SAME_AS(wait_for_stream, cuStreamSynchronize)
SAME_AS(wait_for_event, cuEventSynchronize)
SAME_AS(wait_for_event, cuEventQuery)
SAME_AS(make_stream_wait, cuStreamWaitEvent)
SAME_AS(call_after_stream, cuLaunchHostFunc)
SAME_AS(allocate, cuMemAlloc)
SAME_AS(release, cuMemFree)
SAME_AS(get_device_pointer, cuMemHostGetDevicePointer)
SAME_AS(copy, cuMemcpyAsync)

IGNORED(cuInit) IGNORED(cuDevicePrimaryCtxRelease) IGNORED(cuEventDestroy) IGNORED(cuFuncSetAttribute)
IGNORED(cuMemPoolDestroy) IGNORED(cuMemPoolSetAccess) IGNORED(cuMemPoolSetAttribute) IGNORED(cuMemPoolTrimTo)
IGNORED(cuModuleUnload) IGNORED(cuStreamDestroy) IGNORED(cuMemHostRegister) IGNORED(cuMemHostUnregister)

REFUSED(cuCtxCreate) REFUSED(cuCtxDestroy) REFUSED(cuEventElapsedTime) REFUSED(cuGraphAddEmptyNode)
REFUSED(cuGraphAddEventRecordNode) REFUSED(cuGraphAddKernelNode) REFUSED(cuGraphAddMemcpyNode)
REFUSED(cuGraphAddMemsetNode) REFUSED(cuGraphCreate) REFUSED(cuGraphDestroy) REFUSED(cuGraphExecDestroy)
REFUSED(cuGraphGetNodes) REFUSED(cuGraphInstantiate) REFUSED(cuGraphLaunch) REFUSED(cuMemAllocFromPoolAsync)
REFUSED(cuMemAllocManaged) REFUSED(cuMemFreeAsync) REFUSED(cuMemFreeHost) REFUSED(cuMemHostAlloc)
REFUSED(cuMemPoolGetAttribute) REFUSED(cuMemPrefetchAsync) REFUSED(cuMemcpyHtoDAsync)
REFUSED(cuMemsetD16Async) REFUSED(cuMemsetD32Async) REFUSED(cuMemsetD8Async) REFUSED(cuModuleGetGlobal)
