/* Shares a kernel's tasks among threads, and runs batches of kernels. It is one library, which all the others use. */

/* The loader fills this with the OpenMP runtime that PyTorch uses, so that both share one pool of threads. */
struct {
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    int (*thread)(void);
    int (*threads)(void);
    i64 may_spin; /* between the kernels of a batch */
} refcompiler_openmp;

struct job {
    task_range *run;
    const i64 *args;
    i64 tasks, parts, bytes;
    char *memory;
    i64 piece; /* the tasks that a thread takes at a time, or 0 if each part is run in one go */
    struct cursor { _Alignas(64) i64 taken; } *cursors; /* one for each part */
    i32 fault;
};

/* How to run a batch as the step of a loop. `steps` and `condition` are numbers of arguments, or negative for none.
   `words` has a pair for each tensor that moves: the numbers of its argument, and of that for its bytes in a step. */
struct repeat {
    i64 steps, condition, moves, words[];
};

/* The threads of a batch. OpenMP makes a system call or two for each parallel region, so a batch opens only one. Its
   first thread goes through the kernels, and hands the others a job in each round. */
struct crew {
    _Alignas(64) i64 round;
    struct job *job; /* null at the end */
    i64 size;        /* 0 until the region is open */
    _Alignas(64) i64 finished; /* by all helpers, in all rounds */
    _Alignas(64) const struct repeat *repeat;
    const i64 *table, *entry; /* of the next kernel */
    i64 *args, started, status, kernels;
    i64 launched, launches; /* in all steps */
    i32 is_wanted;
};

static __thread struct crew *callers_crew;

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

i32 refcompiler_share_tasks(task_range *run, const i64 *args, i64 tasks, i64 parts, char *memory, i64 bytes, i64 pieces) {
    if (parts == 1) return run(args, 0, tasks, memory);
    struct cursor cursors[parts];
    for (i64 part = 0; part < parts; part++) cursors[part].taken = 0;
    i64 piece = pieces < 4 * parts ? 0 : max_index(tasks / min_index(pieces, 32 * parts), 1);
    struct job job = {run, args, tasks, parts, bytes, memory, piece, cursors, 0};
    struct crew *crew = callers_crew;
    if (!refcompiler_openmp.parallel) run_share(&job, 0, 1);
    else if (crew && crew->size) {
        hand_out(crew, &job);
        run_share(&job, 0, crew->size);
        await(&crew->finished, crew->round * (crew->size - 1));
    } else {
        if (crew) crew->is_wanted = 1;
        refcompiler_openmp.parallel(run_parts, &job, 0, 0);
    }
    return job.fault;
}

/* Python handles a signal, such as Ctrl-C, only when it has control. So a batch pauses after this many milliseconds. */
#define TIME_SLICE 20

INLINE i64 milliseconds(void) {
    struct { long seconds, nanoseconds; } now;
    extern int clock_gettime(int, void *);
#ifdef __linux__
    clock_gettime(6 /* CLOCK_MONOTONIC_COARSE, which costs a few loads */, &now);
#else
    clock_gettime(0 /* CLOCK_REALTIME */, &now);
#endif
    return now.seconds * 1000 + now.nanoseconds / 1000000;
}

/* Goes on by so many steps, to the first kernel. */
INLINE void advance(struct crew *crew, i64 steps) {
    const i64 *move = crew->repeat->words;
    for (i64 k = 0; k < crew->repeat->moves; k++, move += 2) crew->args[move[0]] += steps * crew->args[move[1]];
    crew->entry = crew->table + 1;
}

INLINE i32 has_work(const struct crew *crew) { return crew->launched < crew->launches && !crew->status; }

INLINE void test_condition(struct crew *crew) {
    i64 condition = crew->repeat->condition;
    if (condition >= 0 && !*(const char *)crew->args[condition]) crew->launches = crew->launched;
}

static void run_next_kernel(struct crew *crew) {
    const i64 *entry = crew->entry, *args = crew->args;
    i64 own[entry[1]], workspace = args[*crew->table];
    for (i64 k = 0; k < entry[1]; k++) own[k] = entry[2 + k] < 0 ? workspace + ~entry[2 + k] : args[entry[2 + k]];
    i32 fault = ((i32(*)(const i64 *))entry[0])(own);
    if (fault) crew->status = crew->launched % crew->kernels << 8 | fault;
    crew->launched++, crew->entry += 2 + entry[1];
    if (!*crew->entry) advance(crew, 1), test_condition(crew);
    if (has_work(crew) && milliseconds() - crew->started >= TIME_SLICE) crew->status = crew->launched << 8;
}

static void work_in_crew(void *data) {
    struct crew *crew = data;
    i64 thread = refcompiler_openmp.thread(), threads = refcompiler_openmp.threads();
    if (thread == 0) {
        crew->size = threads;
        while (has_work(crew)) run_next_kernel(crew);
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
   The argument after the workspace is the launch to start at. A pause returns the next one, times 256, and no fault.
   The crew gathers only after a kernel has used threads, and if two more launches follow. */
static i64 run_batch(const struct repeat *repeat, const i64 *table, const i64 *given) {
    i64 args[*table + 1], first = given[*table + 1];
    __builtin_memcpy(args, given, sizeof args);
    struct crew crew = {.repeat = repeat, .table = table, .args = args, .started = milliseconds(), .launched = first};
    for (const i64 *entry = table + 1; *entry; entry += 2 + entry[1]) crew.kernels++;
    crew.launches = crew.kernels * (repeat->steps < 0 ? 1 : args[repeat->steps]);
    advance(&crew, first / crew.kernels);
    for (i64 k = 0; k < first % crew.kernels; k++) crew.entry += 2 + crew.entry[1];
    if (!first) test_condition(&crew);
    if (refcompiler_openmp.may_spin) callers_crew = &crew;
    while (has_work(&crew)) {
        if (crew.is_wanted && crew.launched + 1 < crew.launches) refcompiler_openmp.parallel(work_in_crew, &crew, 0, 0);
        else run_next_kernel(&crew);
    }
    callers_crew = 0;
    return crew.status;
}

i32 refcompiler_batch(const i64 *table, const i64 *args) {
    static const struct repeat once = {-1, -1, 0};
    return run_batch(&once, table, args);
}

/* The batch's table follows the moves. */
i64 refcompiler_loop(const struct repeat *repeat, const i64 *args) {
    return run_batch(repeat, repeat->words + 2 * repeat->moves, args);
}
