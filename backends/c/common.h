/* What every kernel needs, whatever its vector width: scalar types, 16-bit floats, and threads. */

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

/* The loader fills this with the OpenMP runtime that PyTorch uses, so that both share one pool of threads. The last
   three, which may be null, are a thread-local variable that all our libraries share: the caller's crew. */
struct {
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    int (*thread)(void);
    int (*threads)(void);
    void *(*get)(void *key);
    int (*set)(void *key, void *value);
    void *key;
} refcompiler_openmp;

/* Runs a range of a kernel's tasks, in private memory, and returns its faults. */
typedef i32 task_range(const i64 *args, i64 begin, i64 end, char *memory);

struct job {
    task_range *run;
    const i64 *args;
    i64 tasks, parts, bytes;
    char *memory;
    i64 piece; /* the tasks that a thread takes at a time, or 0 if each part is run in one go */
    struct cursor { _Alignas(64) i64 taken; } *cursors; /* one for each part */
    i32 fault;
};

/* The threads of a batch. OpenMP makes a system call or two for each parallel region, so a batch opens only one. Its
   first thread goes through the kernels, and hands the others a job in each round. */
struct crew {
    _Alignas(64) i64 round;
    struct job *job; /* null at the end */
    i64 size;        /* 0 until the region is open */
    _Alignas(64) i64 finished; /* by all helpers, in all rounds */
    _Alignas(64) const i64 *table, *args;
    i64 workspace;
    i32 kernels_done, status, is_wanted;
};

/* Cores differ in speed, by design or for what else they run. So where tasks come in pieces, a thread that has finished
   its own part helps with the others. */
static void run_share(struct job *job, i64 thread, i64 threads) {
    i64 parts = job->parts, piece = job->piece;
    i32 fault = 0;
    for (i64 turn = thread; thread < parts && turn < (piece ? thread + parts : parts); turn += piece ? 1 : threads) {
        i64 part = turn % parts, begin = job->tasks * part / parts, end = job->tasks * (part + 1) / parts, at;
        if (!piece) fault |= job->run(job->args, begin, end, job->memory + part * job->bytes);
        else while ((at = begin + __atomic_fetch_add(&job->cursors[part].taken, piece, __ATOMIC_RELAXED)) < end)
            fault |= job->run(job->args, at, min_index(at + piece, end), job->memory + thread * job->bytes);
    }
    if (fault) __atomic_fetch_or(&job->fault, fault, __ATOMIC_RELAXED);
}

static void run_parts(void *job) { run_share(job, refcompiler_openmp.thread(), refcompiler_openmp.threads()); }

/* Spins at first. Then it makes way, since the thread that it waits for may need this core, and at last it sleeps. */
OUTLINE void await(i64 *counter, i64 value) {
    extern int sched_yield(void), usleep(unsigned);
    for (i64 tries = 0; __atomic_load_n(counter, __ATOMIC_ACQUIRE) < value; tries++) {
        if (tries > 30000) usleep(50);
        else if (tries > 1000) sched_yield();
#ifdef __x86_64__
        else __builtin_ia32_pause();
#endif
    }
}

INLINE void hand_out(struct crew *crew, struct job *job) {
    crew->job = job;
    __atomic_store_n(&crew->round, crew->round + 1, __ATOMIC_RELEASE);
}

/* A thread is worth waking for each `grain` of work. */
INLINE i64 count_parts(i64 threads, i64 tasks, i64 work, i64 grain) {
    return max_index(min_index(min_index(refcompiler_openmp.parallel ? threads : 1, tasks), work / grain), 1);
}

/* `pieces` is how many the work would pay for, or 0 if it matters which thread runs a task. */
OUTLINE i32 run_tasks(task_range *run, const i64 *args, i64 tasks, i64 parts, char *memory, i64 bytes, i64 pieces) {
    if (parts == 1) return run(args, 0, tasks, memory);
    struct cursor cursors[parts];
    for (i64 part = 0; part < parts; part++) cursors[part].taken = 0;
    i64 piece = pieces < 4 * parts ? 0 : max_index(tasks / min_index(pieces, 32 * parts), 1);
    struct job job = {run, args, tasks, parts, bytes, memory, piece, cursors, 0};
    struct crew *crew = refcompiler_openmp.key ? refcompiler_openmp.get(refcompiler_openmp.key) : 0;
    if (crew && crew->size) {
        hand_out(crew, &job);
        run_share(&job, 0, crew->size);
        await(&crew->finished, crew->round * (crew->size - 1));
    } else {
        if (crew) crew->is_wanted = 1;
        refcompiler_openmp.parallel(run_parts, &job, 0, 0);
    }
    return job.fault;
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

static void run_next_kernel(struct crew *crew) {
    const i64 *entry = crew->table;
    i64 own[entry[1]];
    for (i64 k = 0; k < entry[1]; k++) own[k] = entry[2 + k] < 0 ? crew->workspace + ~entry[2 + k] : crew->args[entry[2 + k]];
    i32 fault = ((i32(*)(const i64 *))entry[0])(own);
    if (fault) crew->status = crew->kernels_done << 8 | fault;
    crew->kernels_done++, crew->table += 2 + entry[1];
}

static void work_in_crew(void *data) {
    struct crew *crew = data;
    i64 thread = refcompiler_openmp.thread(), threads = refcompiler_openmp.threads();
    if (thread == 0) {
        crew->size = threads;
        while (*crew->table && !crew->status) run_next_kernel(crew);
        hand_out(crew, 0);
        return;
    }
    for (i64 round = 1; await(&crew->round, round), crew->job; round++) {
        run_share(crew->job, thread, threads);
        __atomic_fetch_add(&crew->finished, 1, __ATOMIC_RELEASE);
    }
}

/* Runs kernels in turn. The table starts with the number of the argument that points to the workspace. Then each
   kernel has its address, its argument count, and for each argument the number of one of ours, or the complement of
   an offset into the workspace. Returns the first kernel that faults, times 256, plus its faults.
   The crew gathers only after a kernel has used threads, and if two more kernels follow. */
i32 refcompiler_batch(const i64 *table, const i64 *args) {
    struct crew crew = {.table = table + 1, .args = args, .workspace = args[*table]};
    if (refcompiler_openmp.key) refcompiler_openmp.set(refcompiler_openmp.key, &crew);
    while (*crew.table && !crew.status) {
        if (crew.is_wanted && crew.table[2 + crew.table[1]]) refcompiler_openmp.parallel(work_in_crew, &crew, 0, 0);
        else run_next_kernel(&crew);
    }
    if (refcompiler_openmp.key) refcompiler_openmp.set(refcompiler_openmp.key, 0);
    return crew.status;
}
