// Tensors whose dtype, fp32 or bf16, is known only at run time (the branch is cheaper than the load), and threading.
#pragma once

#include <cpuid.h>

#include <atomic>

#include "simd.h"

#ifdef __AVX512F__
inline const bool HAS_BF16 = [] {
    unsigned features, others, bf16 = 1 << 5;  // bit_AVX512BF16, which g++ has since version 10
    return __get_cpuid_count(7, 1, &features, &others, &others, &others) && features & bf16;
}();
#endif

INLINE Floats load(const BFloat16* from) {
#ifdef __AVX512F__
    return (Floats)((Words)_mm512_cvtepu16_epi32(read<__m256i>(from)) << 16);
#else
    return (Floats)((Words)_mm256_cvtepu16_epi32(read<__m128i>(from)) << 16);
#endif
}

// Contiguous, or null. It mirrors `TensorArgument` in native.py.
struct Tensor {
    void* data;
    Index is_bf16;

    explicit operator bool() const { return data; }
    float* floats() const { return static_cast<float*>(data); }
    BFloat16* bf16s() const { return static_cast<BFloat16*>(data); }

    INLINE uintptr_t address(Index index) const { return uintptr_t(data) + index * (is_bf16 ? 2 : 4); }
    INLINE void prefetch(Index index) const { __builtin_prefetch(reinterpret_cast<const char*>(address(index))); }

    INLINE Floats get(Index index, Constant<LANES> = {}) const {
        return is_bf16 ? load(bf16s() + index) : load(floats() + index);
    }

    INLINE void put(Index index, Floats values, Constant<LANES> = {}) const {
        if (!is_bf16) return store(floats() + index, values);
#ifdef __AVX512F__
        if (HAS_BF16) {
            __m256i narrow;
            asm volatile("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(values));
            return (void)std::memcpy(bf16s() + index, &narrow, sizeof narrow);
        }
#endif
        store(bf16s() + index, values);
    }

    // For tails. Elements past `count`, which may be 0 or negative, read as zeros and are never written.
    INLINE Floats get(Index index, Index count) const { return count >= LANES ? get(index) : get_tail(index, count); }

    INLINE void put(Index index, Floats values, Index count) const {
        if (count >= LANES) put(index, values);
        else put_tail(*this, index, values, count);
    }

  private:
    INLINE Floats get_tail(Index index, Index count) const {
        return count > 0 ? load_tail(*this, index, count) : Floats{};
    }

    __attribute__((noinline)) static Floats load_tail(Tensor from, Index index, Index count) {
        Index bytes = from.is_bf16 ? 2 : 4;
        Floats buffer{};
        std::memcpy(&buffer, static_cast<char*>(from.data) + index * bytes, count * bytes);
        return Tensor{&buffer, from.is_bf16}.get(0);
    }

    __attribute__((noinline)) static void put_tail(Tensor to, Index index, Floats values, Index count) {
        Index bytes = to.is_bf16 ? 2 : 4;
        Floats buffer;
        Tensor{&buffer, to.is_bf16}.put(0, values);
        if (count > 0) std::memcpy(static_cast<char*>(to.data) + index * bytes, &buffer, count * bytes);
    }
};

// Work for the threads of a parallel region. A thread takes long runs of tasks at first, so that it can prefetch, and
// single tasks at the end. OpenMP's guided schedule starts with runs so long that one slow thread delays the rest.
class TaskQueue {
    const Index count;
    std::atomic<Index> next{0};

  public:
    explicit TaskQueue(Index count) : count(count) {}

    template <class Run>
    INLINE void for_each(Run run) {
        for (Index start = 0, parts = 3 * omp_get_num_threads(); start < count;) {
            Index size = (count - next.load(std::memory_order_relaxed)) / parts;
            size = std::max<Index>(size, 1), start = next.fetch_add(size, std::memory_order_relaxed);
            for (Index task = start; task < std::min(start + size, count); task++) run(task);
        }
    }
};

// Calls visit(start, count) for each vector of `size` elements, split among the threads.
template <class Visit>
INLINE void parallel_for_each_vector(Index size, Index threads, Visit visit) {
#pragma omp parallel for schedule(static) num_threads(threads) if (size > 16384) firstprivate(visit)
    for (Index start = 0; start < size; start += LANES) visit(start, size - start);
}
