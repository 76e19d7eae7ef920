// The part of libamdhip64 that Triton's AMD driver calls. hip_runtime.py fills in `card`, and runs the launches.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <string.h>

struct {
    const char *arch;
    int shared_bytes;
    void *launch;
} card;

static uintptr_t last_handle;

static hipError_t properties(hipDeviceProp_t *found, int device) {
    *found = (hipDeviceProp_t){.sharedMemPerBlock = card.shared_bytes, .warpSize = 32};
    strcpy(found->gcnArchName, card.arch);
    return hipSuccess;
}

static hipError_t new_handle(uintptr_t *handle) {
    *handle = ++last_handle;
    return hipSuccess;
}

static hipError_t function_attribute(int *value, hipFunction_attribute attribute) {
    *value = attribute == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return hipSuccess;
}

static hipError_t device_pointer(void **found, hipPointer_attribute attribute, void *pointer) {
    *found = pointer;
    return hipSuccess;
}

static hipError_t succeed(void) { return hipSuccess; }

static hipError_t refuse(void) { return hipErrorNotSupported; }

static const char *error_text(hipError_t error) { return "the emulated Radeon failed"; }

hipError_t hipDriverGetVersion(int *version) {
    *version = HIP_VERSION;
    return hipSuccess;
}

hipError_t hipGetProcAddress(const char *symbol, void **found, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
    const struct {
        const char *symbol;
        void *function;
    } served[] = {
        {"hipGetDeviceProperties", properties},
        {"hipModuleLoadDataEx", new_handle},
        {"hipModuleGetFunction", new_handle},
        {"hipModuleUnload", succeed},
        {"hipFuncGetAttribute", function_attribute},
        {"hipPointerGetAttribute", device_pointer},
        {"hipModuleLaunchKernel", card.launch},
        {"hipGetLastError", succeed},
        {"hipGetErrorString", error_text},
    };
    *found = refuse;
    for (size_t i = 0; i < sizeof served / sizeof *served; i++)
        if (!strcmp(symbol, served[i].symbol))
            *found = served[i].function;
    return hipSuccess;
}
