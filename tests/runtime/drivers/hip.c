/* Stands in for libamdhip64.so. */

#include "stand_in.h"

const char *hipGetErrorName(int error) { return "hipErrorNotSupported"; }
const char *hipGetErrorString(int error) { return "refused by the stand-in"; }
int hipCtxGetCurrent(Context **context) { *context = current; return 0; }
int hipDeviceCanAccessPeer(int *can) { *can = 0; return 0; }
int hipSetDevice(int gpu) { return set_context(&contexts[gpu]); }

/* IREE pins a staging buffer as it opens a device. */
int hipHostMalloc(void **memory, size_t size) {
  on_other_call("hipHostMalloc");
  *memory = malloc(size);
  return 0;
}

SAME_AS(count_gpus, hipGetDeviceCount)
SAME_AS(get_gpu, hipDeviceGet)
SAME_AS(get_name, hipDeviceGetName)
SAME_AS(get_uuid, hipDeviceGetUuid)
SAME_AS(get_attribute, hipDeviceGetAttribute)
SAME_AS(get_attribute, hipFuncGetAttribute)
SAME_AS(make_handle, hipStreamCreateWithFlags)
SAME_AS(make_handle, hipEventCreate)
SAME_AS(make_handle, hipEventCreateWithFlags)
SAME_AS(make_handle, hipMemPoolCreate)
SAME_AS(retain_context, hipDevicePrimaryCtxRetain)
SAME_AS(set_context, hipCtxSetCurrent)
SAME_AS(push_context, hipCtxPushCurrent)
SAME_AS(pop_context, hipCtxPopCurrent)
SAME_AS(load_module, hipModuleLoadDataEx)
SAME_AS(get_function, hipModuleGetFunction)
SAME_AS(launch, hipModuleLaunchKernel)
SAME_AS(record_event, hipEventRecord)
SAME_AS(wait_for_stream, hipStreamSynchronize)
SAME_AS(wait_for_event, hipEventSynchronize)
SAME_AS(wait_for_event, hipEventQuery)
SAME_AS(make_stream_wait, hipStreamWaitEvent)
SAME_AS(call_after_stream, hipLaunchHostFunc)
SAME_AS(allocate, hipMalloc)
SAME_AS(release, hipFree)
SAME_AS(get_device_pointer, hipHostGetDevicePointer)
SAME_AS(copy, hipMemcpyAsync)

IGNORED(hipInit) IGNORED(hipGetLastError) IGNORED(hipDevicePrimaryCtxRelease) IGNORED(hipEventDestroy)
IGNORED(hipFuncSetAttribute) IGNORED(hipMemPoolDestroy) IGNORED(hipMemPoolSetAttribute)
IGNORED(hipMemPoolTrimTo) IGNORED(hipModuleUnload) IGNORED(hipStreamDestroy) IGNORED(hipHostRegister)
IGNORED(hipHostUnregister)

REFUSED(hipDeviceEnablePeerAccess) REFUSED(hipEventElapsedTime) REFUSED(hipFreeAsync)
REFUSED(hipGraphAddEmptyNode) REFUSED(hipGraphAddEventRecordNode) REFUSED(hipGraphAddKernelNode)
REFUSED(hipGraphAddMemsetNode) REFUSED(hipGraphCreate) REFUSED(hipGraphDestroy) REFUSED(hipGraphExecDestroy)
REFUSED(hipGraphInstantiate) REFUSED(hipGraphLaunch) REFUSED(hipHostFree) REFUSED(hipLaunchKernel)
REFUSED(hipMallocAsync) REFUSED(hipMallocFromPoolAsync) REFUSED(hipMallocManaged)
REFUSED(hipMemPoolGetAttribute) REFUSED(hipMemPrefetchAsync) REFUSED(hipMemcpy) REFUSED(hipMemcpyHtoDAsync)
REFUSED(hipMemset) REFUSED(hipMemsetAsync) REFUSED(hipMemsetD16Async) REFUSED(hipMemsetD32Async)
REFUSED(hipMemsetD8Async) REFUSED(hipModuleGetGlobal) REFUSED(hipModuleLoadData)
