#pragma once

#include <cstddef>

namespace shardwise {

// From now on, large CPU tensors of this process come from a heap that keeps freed memory, in huge
// pages. The C library gives such blocks back to the kernel at once, so a training step would fault
// its logits and gradients in afresh every time. Does nothing with SHARDWISE_CPU_CACHE=0, if called
// again, or if something else has replaced torch's allocator.
void cache_cpu_memory();

// Gives what that heap keeps back to the kernel.
void empty_cpu_cache();
// Gives back about so many bytes of it, for memory that is about to be taken elsewhere.
void lend_cpu_cache(std::size_t bytes);
// Faults the pages that were lent in again. Call it as soon as that other memory is free: a virtual
// machine may return pages that stay free to its host, and they are then very slow to get.
void take_back_cpu_cache();

}  // namespace shardwise
