// MLX does not tell where a buffer is on the device, but a kernel can.

#include "common.cuh"

KERNEL(const void* buffer, u64* address) { *address = u64(buffer); }
