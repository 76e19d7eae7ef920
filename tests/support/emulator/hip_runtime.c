// Stands in for amdhip64, under AMD's own header. hip_runtime.py fills in `machine`, and runs the launches.
// Built with ZLUDA defined, it is the one function of ZLUDA's nvcuda that the pack calls.
#include <stdint.h>
#include <string.h>

#ifdef ZLUDA

// As zluda_ext.rs declares it. A stream here is its HIP stream plus 1000; 0 and 1 are the default one.
typedef struct {
    int status;
    uintptr_t value;
} Result;

Result zluda_get_hip_object(uintptr_t object, int kind) {
    if (kind != 1 || (object > 1 && object < 1000))
        return (Result){400, 0};
    return (Result){0, object <= 1 ? 0 : object - 1000};
}

#else

#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

struct {
    const char *arches[8];
    int device;
    hipError_t last_error;
    hipError_t (*find)(hipFunction_t *, const void *image, const char *name);
    hipError_t (*launch)(hipFunction_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                         hipStream_t, void **, void **);
} machine;

static hipError_t noted(hipError_t status) { return status ? machine.last_error = status : status; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t *found, int device) {
    *found = (hipDeviceProp_t){.name = "AMD Radeon Graphics", .sharedMemPerBlock = 65536, .warpSize = 32};
    strcpy(found->gcnArchName, machine.arches[device]);
    return hipSuccess;
}

hipError_t hipSetDevice(int device) {
    machine.device = device;
    return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
    *module = (hipModule_t)image;
    return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
    return noted(machine.find(function, module, name));
}

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attribute, hipFunction_t function) {
    *value = attribute == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                 hipStream_t stream, void **parameters, void **extra) {
    if (extra || block_y != 1 || block_z != 1 || !grid_x || !grid_y || !grid_z)
        return noted(hipErrorInvalidValue);
    return noted(machine.launch(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream,
                                parameters, extra));
}

hipError_t hipGetLastError(void) {
    hipError_t status = machine.last_error;
    machine.last_error = hipSuccess;
    return status;
}

const char *hipGetErrorString(hipError_t error) { return "the emulated Radeon failed"; }

// The rest is for Triton's own driver, which starts other packages' kernels.

static hipError_t device_pointer(void **found, hipPointer_attribute attribute, void *pointer) {
    *found = pointer;
    return hipSuccess;
}

static hipError_t succeed(void) { return hipSuccess; }

static hipError_t refuse(void) { return hipErrorNotSupported; }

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
        {"hipGetDeviceProperties", hipGetDeviceProperties},
        {"hipModuleLoadDataEx", hipModuleLoadData},
        {"hipModuleGetFunction", hipModuleGetFunction},
        {"hipModuleUnload", succeed},
        {"hipFuncGetAttribute", hipFuncGetAttribute},
        {"hipPointerGetAttribute", device_pointer},
        {"hipModuleLaunchKernel", hipModuleLaunchKernel},
        {"hipGetLastError", hipGetLastError},
        {"hipGetErrorString", hipGetErrorString},
    };
    *found = refuse;
    for (size_t i = 0; i < sizeof served / sizeof *served; i++)
        if (!strcmp(symbol, served[i].symbol))
            *found = served[i].function;
    return hipSuccess;
}

#endif
