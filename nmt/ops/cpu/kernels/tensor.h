// Tensors whose type, fp32 or bf16, is known only at run time. The branch costs less than the load that it chooses.
#pragma once

#include <cpuid.h>
#include <omp.h>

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

// Contiguous, or null. Mirrored in native.py.
struct Numbers {
    void* data;
    Index is_bf16;

    explicit operator bool() const { return data; }
    float* floats() const { return static_cast<float*>(data); }
    BFloat16* halves() const { return static_cast<BFloat16*>(data); }

    INLINE uintptr_t address(Index place) const { return uintptr_t(data) + place * (is_bf16 ? 2 : 4); }
    INLINE void fetch(Index place) const { __builtin_prefetch(reinterpret_cast<const char*>(address(place))); }

    INLINE Floats get(Index place, Constant<LANES> = {}) const {
        return is_bf16 ? load(halves() + place) : load(floats() + place);
    }

    INLINE void put(Index place, Floats values, Constant<LANES> = {}) const {
        if (!is_bf16) return store(floats() + place, values);
#ifdef __AVX512F__
        if (HAS_BF16) {
            __m256i narrow;
            asm volatile("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(values));
            return (void)std::memcpy(halves() + place, &narrow, sizeof narrow);
        }
#endif
        store(halves() + place, values);
    }

    // For ragged ends. What lies past `count`, which may be below 1, reads as zeros and is never written.
    INLINE Floats get(Index place, Index count) const { return count >= LANES ? get(place) : get_few(place, count); }

    INLINE void put(Index place, Floats values, Index count) const {
        if (count >= LANES) put(place, values);
        else put_few(*this, place, values, count);
    }

  private:
    INLINE Floats get_few(Index place, Index count) const { return count > 0 ? gather(*this, place, count) : Floats{}; }

    __attribute__((noinline)) static Floats gather(Numbers from, Index place, Index count) {
        Index bytes = from.is_bf16 ? 2 : 4;
        Floats room{};
        std::memcpy(&room, static_cast<char*>(from.data) + place * bytes, count * bytes);
        return Numbers{&room, from.is_bf16}.get(0);
    }

    __attribute__((noinline)) static void put_few(Numbers to, Index place, Floats values, Index count) {
        Index bytes = to.is_bf16 ? 2 : 4;
        Floats room;
        Numbers{&room, to.is_bf16}.put(0, values);
        if (count > 0) std::memcpy(static_cast<char*>(to.data) + place * bytes, &room, count * bytes);
    }
};

// Tasks for the threads of a parallel region. Each takes long runs at first, so that it can fetch ahead, and single
// ones at the end. OpenMP's guided schedule hands out a thread's whole share at once, and so waits for a slow one.
class Tasks {
    const Index count;
    std::atomic<Index> next{0};

  public:
    explicit Tasks(Index count) : count(count) {}

    template <class Run>
    INLINE void share(Run run) {
        for (Index seen = 0, parts = 3 * omp_get_num_threads(); seen < count;) {
            Index size = (count - next.load(std::memory_order_relaxed)) / parts;
            size = std::max<Index>(size, 1), seen = next.fetch_add(size, std::memory_order_relaxed);
            for (Index task = seen; task < std::min(seen + size, count); task++) run(task);
        }
    }
};

// Calls visit(start, count) for each vector of `size` numbers, which the threads share out.
template <class Visit>
INLINE void in_parallel(Index size, Index threads, Visit visit) {
#pragma omp parallel for schedule(static) num_threads(threads) if (size > 16384) firstprivate(visit)
    for (Index start = 0; start < size; start += LANES) visit(start, size - start);
}
