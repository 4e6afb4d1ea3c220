/* LLVM calls this to round to bf16 on a CPU that has no instruction for it. GCC's library has it only
 * from version 13 on, and without it Burn's own bf16 kernels do not run on CubeCL's CPU runtime. */
#include <stdint.h>

/* The result travels in the low half of a float's register. */
float __truncsfbf2(float value) {
  union { float value; uint32_t bits; } word = {value};
  word.bits = value != value ? 0x7fc0 : (word.bits + 0x7fff + (word.bits >> 16 & 1)) >> 16;
  return word.value;
}
