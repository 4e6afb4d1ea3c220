/* A CUDA driver that reports a GPU and executes nothing, so that a machine without a GPU can
 * compile every kernel through the real launch path. Whatever is read back from it is meaningless.
 * `./dev` adds a stub that succeeds for each function of the driver that is not here. */
#define _GNU_SOURCE
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, INVALID_PTX = 218, NOT_FOUND = 500 };
static const size_t MEMORY_BYTES = (size_t)80 << 30;

static int give(int *to, int value) { *to = value; return SUCCESS; }

static int setting(const char *name, int otherwise) {
  const char *chosen = getenv(name);
  return chosen ? atoi(chosen) : otherwise;
}

int cuDriverGetVersion(int *version) { return give(version, setting("NULL_CUDA_VERSION", 13000)); }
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
static int capability(void) { return setting("NULL_CUDA_CAPABILITY", 90); }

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
MAKES_HANDLE(cuStreamCreate)
MAKES_HANDLE(cuStreamCreateWithPriority)

struct kernel {
  const char *form;
  char *name;
  int most_shared;
};

/* A kernel whose code holds $NULL_CUDA_REFUSE fails to load: always, or the first $NULL_CUDA_REFUSALS times. */
int cuModuleLoadData(struct kernel **module, const char *code) {
  static int refusals;
  const Elf64_Ehdr *elf = (const Elf64_Ehdr *)code;
  int is_cubin = !memcmp(code, ELFMAG, SELFMAG);
  /* A cubin's names lie before its table of sections. */
  size_t bytes = is_cubin ? elf->e_shoff : strlen(code);
  const char *refused = getenv("NULL_CUDA_REFUSE");
  if (refused && memmem(code, bytes, refused, strlen(refused)) && refusals++ < setting("NULL_CUDA_REFUSALS", 1 << 30))
    return INVALID_PTX;
  *module = malloc(sizeof **module);
  **module = (struct kernel){.form = is_cubin ? "cubin" : "ptx", .most_shared = 48 << 10};
  return SUCCESS;
}

int cuModuleGetFunction(struct kernel **function, struct kernel *module, const char *name) {
  module->name = strdup(name);
  *function = module;
  return SUCCESS;
}

int cuFuncSetAttribute(struct kernel *function, int attribute, int value) {
  if (attribute != 8) return SUCCESS; /* the most dynamic shared memory */
  return value > shared_kib() << 10 ? INVALID_VALUE : give(&function->most_shared, value);
}

struct launch {
  unsigned grid[3], block[3], shared;
  void *stream, *attributes;
  unsigned attribute_count;
};

/* Only this crate launches so. With $NULL_CUDA_TRACE, each launch is a line on standard error. */
int cuLaunchKernelEx(const struct launch *launch, struct kernel *function) {
  if (launch->shared > function->most_shared) return INVALID_VALUE;
  if (getenv("NULL_CUDA_TRACE"))
    fprintf(stderr, "launched %s %s %u %s\n", function->name, function->form, launch->shared,
            launch->attribute_count ? "dependent" : "serial");
  return SUCCESS;
}

/* The limits of a tensor map that depend on the tensor and the tiles. Axes are innermost first, which has no stride. */
int cuTensorMapEncodeTiled(void *map, int type, unsigned rank, size_t address, const size_t *shape,
                           const size_t *strides, const unsigned *box) {
  for (unsigned axis = 0; axis < rank; axis++)
    if (!shape[axis] || !box[axis] || box[axis] > 256 || (axis ? strides[axis - 1] : address) % 16) return INVALID_VALUE;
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
