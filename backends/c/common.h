/* What every kernel needs, whatever its vector width: scalar types, 16-bit floats, and tasks. */

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef float f32;
typedef double f64;
typedef u32 lanes; /* bit k says whether lane k of a vector is in use */

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline, noclone)) /* GCC's specialized copies allocate registers badly */
#define UNROLL _Pragma("GCC unroll 16")
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define EACH_LANE(l, on) for (lanes rest_ = (on), l; rest_ && (l = __builtin_ctz(rest_), 1); rest_ &= rest_ - 1)

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define HAS_AVX512 1
#endif
#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define HAS_AVX2 1
#endif
#if HAS_AVX512
#define VECTOR_BYTES 64
#elif HAS_AVX2
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#define LANE_NUMBERS_x2 0, 1
#define LANE_NUMBERS_x4 LANE_NUMBERS_x2, 2, 3
#define LANE_NUMBERS_x8 LANE_NUMBERS_x4, 4, 5, 6, 7
#define LANE_NUMBERS_x16 LANE_NUMBERS_x8, 8, 9, 10, 11, 12, 13, 14, 15

/* Indices round down, where C rounds toward zero. Divisors are positive. */
INLINE i64 floor_div(i64 a, i64 b) { return a / b - (a % b < 0); }
INLINE i64 floor_mod(i64 a, i64 b) { return a % b + (a % b < 0 ? b : 0); }
INLINE i64 min_index(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max_index(i64 a, i64 b) { return a > b ? a : b; }

INLINE i32 bits_f32(f32 x) { return (union { f32 f; i32 i; }){.f = x}.i; }
INLINE f32 bits_i32(i32 x) { return (union { i32 i; f32 f; }){.i = x}.f; }
INLINE i64 bits_f64(f64 x) { return (union { f64 f; i64 i; }){.f = x}.i; }
INLINE f64 bits_i64(i64 x) { return (union { i64 i; f64 f; }){.i = x}.f; }

/* In a register, a 16-bit float is the float32 of the same value. get_ widens one from memory, round_ takes any
   float32 to the nearest such value, and put_ narrows a value that is rounded already. */
INLINE f32 get_bf16(u16 x) { return bits_i32((u32)x << 16); }
INLINE u16 put_bf16(f32 x) { return (u32)bits_f32(x) >> 16; }
INLINE f32 round_bf16(f32 x) {
    u32 bits = bits_f32(x);
    return x != x ? NAN : bits_i32((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}
INLINE f32 get_f16(u16 x) {
    i32 rest = (x & 0x7fff) << 13;
    return __builtin_copysignf(rest >= 0x7c00 << 13 ? bits_i32(rest | 0x7f800000) : bits_i32(rest) * 0x1p112f, x & 0x8000 ? -1 : 1);
}
INLINE u16 put_f16(f32 x) {
    f32 size = __builtin_fabsf(x);
    return ((u32)bits_f32(x) >> 16 & 0x8000) | (x != x ? 0x7e00 : size > 65504 ? 0x7c00 : bits_f32(size * 0x1p-112f) >> 13);
}
INLINE f32 round_f16(f32 x) {
    f32 size = __builtin_fabsf(x);
    if (!(size < 65520)) return x * INFINITY;
    /* Adding a number 2^13 times as large pushes out the bits that do not fit. */
    f32 large = size < 0x1p-14f ? 0.5f : bits_i32(bits_f32(size) & 0x7f800000) * 0x1p13f;
    return __builtin_copysignf(size + large - large, x);
}

/* Runs a range of a kernel's tasks, in private memory, and returns its faults. */
typedef i32 task_range(const i64 *args, i64 begin, i64 end, char *memory);

/* The loader points this at threads.h. `pieces` is how many the work would pay for, or 0 if it matters which thread
   runs a task. */
i32 (*refcompiler_run_tasks)(task_range *run, const i64 *args, i64 tasks, i64 parts, char *memory, i64 bytes, i64 pieces);

/* A thread is worth waking for each `grain` of work. */
INLINE i64 count_parts(i64 threads, i64 tasks, i64 work, i64 grain) {
    return max_index(min_index(min_index(threads, tasks), work / grain), 1);
}

/* Fresh memory is mapped on first touch, which can cost more than the kernel. Large pages take far fewer faults. */
INLINE void expect_writes(i64 address, i64 bytes) {
#ifdef __linux__
    extern int madvise(void *, __SIZE_TYPE__, int);
    i64 first = (address + 4095) & -4096;
    if (bytes >= 4 << 20) madvise((void *)first, (address + bytes - first) & -4096, 14 /* MADV_HUGEPAGE */);
#endif
}

INLINE char *line_start(char *memory) { return memory + (-(__UINTPTR_TYPE__)memory & 63); }
