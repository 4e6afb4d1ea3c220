/* A CUDA driver that reports a GPU and executes nothing, so that a machine without a GPU can
 * compile every kernel through the real launch path. Whatever is read back from it is meaningless.
 * `./dev` adds a stub that succeeds for each function of the driver that is not here. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { SUCCESS = 0, INVALID_PTX = 218, NOT_FOUND = 500 };
static const size_t MEMORY_BYTES = (size_t)80 << 30;

static int give(int *to, int value) { *to = value; return SUCCESS; }

int cuDriverGetVersion(int *version) { return give(version, 13000); }
int cuDeviceGetCount(int *count) { return give(count, 1); }
int cuDeviceGet(int *device) { return give(device, 0); }
int cuStreamIsCapturing(void *stream, int *status) { return give(status, 0); }
int cuCtxGetStreamPriorityRange(int *least, int *greatest) { *least = 0; return give(greatest, -1); }
int cuDeviceGetName(char *name) { strcpy(name, "NVIDIA null driver"); return SUCCESS; }
int cuDeviceGetPCIBusId(char *id) { strcpy(id, "0000:01:00.0"); return SUCCESS; }
int cuGetErrorName(int error, const char **name) { *name = "REFUSED"; return SUCCESS; }
int cuGetErrorString(int error, const char **text) { *text = "refused by the null driver"; return SUCCESS; }
int cuDeviceTotalMem_v2(size_t *total) { *total = MEMORY_BYTES; return SUCCESS; }
int cuMemGetInfo_v2(size_t *unused, size_t *total) { *unused = *total = MEMORY_BYTES; return SUCCESS; }

/* Ten times the compute capability: $NULL_CUDA_CAPABILITY, or else an H100's. */
static int capability(void) {
  const char *chosen = getenv("NULL_CUDA_CAPABILITY");
  return chosen ? atoi(chosen) : 90;
}

static int shared_kib(void) { return capability() == 80 ? 163 : capability() == 90 || capability() == 100 ? 227 : 99; }

int cuDeviceGetAttribute(int *value, int attribute) {
  switch (attribute) {
  case 1: case 2: case 3: return give(value, 1024); /* threads of a block, and along x and y */
  case 4: return give(value, 64);                   /* along z */
  case 5: return give(value, 0x7fffffff);           /* blocks along x */
  case 6: case 7: return give(value, 65535);        /* along y and z */
  case 10: return give(value, 32);                  /* threads of a warp */
  case 16: return give(value, 132);                 /* multiprocessors */
  case 75: return give(value, capability() / 10);
  case 76: return give(value, capability() % 10);
  case 97: return give(value, shared_kib() << 10);  /* shared memory of a block */
  default: return give(value, 1);
  }
}

#define MAKES_HANDLE(function) int function(void **handle) { *handle = malloc(1); return SUCCESS; }
MAKES_HANDLE(cuCtxGetCurrent)
MAKES_HANDLE(cuDevicePrimaryCtxRetain)
MAKES_HANDLE(cuEventCreate)
MAKES_HANDLE(cuModuleGetFunction)
MAKES_HANDLE(cuStreamCreate)
MAKES_HANDLE(cuStreamCreateWithPriority)

/* Keeps each kernel as $NULL_CUDA_PTX/N.ptx. CubeCL's own dump gives some kernels the same name.
 * A kernel whose text holds $NULL_CUDA_REFUSE fails to load. */
int cuModuleLoadData(void **module, const char *ptx) {
  static int loaded;
  const char *folder = getenv("NULL_CUDA_PTX"), *refused = getenv("NULL_CUDA_REFUSE");
  if (refused && strstr(ptx, refused)) return INVALID_PTX;
  if (folder) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%04d.ptx", folder, loaded++);
    FILE *file = fopen(path, "w");
    if (!file || fputs(ptx, file) < 0 || fclose(file)) return NOT_FOUND;
  }
  *module = malloc(1);
  return SUCCESS;
}

/* Pages that are never touched cost nothing. */
#define ALLOCATES(function)                                                                        \
  int function(void **memory, size_t bytes) {                                                      \
    *memory = mmap(0, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0); \
    return SUCCESS;                                                                                \
  }
ALLOCATES(cuMemAllocAsync)
ALLOCATES(cuMemAllocHost_v2)
ALLOCATES(cuMemAlloc_v2)
ALLOCATES(cuMemHostAlloc)

/* NVRTC looks for the driver's cache through these, and does without if it finds none. */
int cuGetExportTable(void) { return NOT_FOUND; }
int cuGetProcAddress(void) { return NOT_FOUND; }
int cuGetProcAddress_v2(void) { return NOT_FOUND; }
