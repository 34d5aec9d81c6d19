/* The main function for kernels that run outside Python. tools/standalone.py puts them, and `kernels`, before it.

   It reads launches from its input, runs each four times, and writes the faults and the buffers that result.
   Inline assembly is not instrumented, so each buffer also lies against memory that cannot be touched at all. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define FENCE (1 << 20) /* a multiple of any page size */

__attribute__((weak)) void __asan_poison_memory_region(const volatile void *, size_t);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void *, size_t);

struct buffer {
    i64 bytes, is_written, span;
    char *contents, *pages;
};

/* Threads take turns, which is enough to move each one's share of the work and of the private memory. */
static int current_thread;
static int which_thread(void) { return current_thread; }
static int count_threads(void) { return 3; }
static void each_thread(void (*work)(void *), void *data, unsigned threads, unsigned flags) {
    for (current_thread = 0; current_thread < count_threads(); current_thread++) work(data);
}

static void require(int holds, const char *what) {
    if (!holds) perror(what), exit(2);
}

static i64 read_number(void) {
    i64 number;
    require(fread(&number, sizeof number, 1, stdin) == 1, "read");
    return number;
}

static char *place(struct buffer *b, int at_the_end) {
    b->span = (b->bytes + 0xffff) & -0x10000;
    char *whole = mmap(0, b->span + 2 * FENCE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(whole != MAP_FAILED, "mmap");
    b->pages = whole + FENCE;
    char *start = at_the_end ? b->pages + b->span - b->bytes : b->pages;
    require(!mprotect(b->pages, b->span, PROT_READ | PROT_WRITE), "mprotect");
    memcpy(start, b->contents, b->bytes);
    require(b->is_written || !mprotect(b->pages, b->span, PROT_READ), "mprotect");
    if (__asan_poison_memory_region)
        __asan_poison_memory_region(at_the_end ? b->pages : start + b->bytes, b->span - b->bytes);
    return start;
}

static void release(struct buffer *b) {
    if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(b->pages, b->span);
    munmap(b->pages - FENCE, b->span + 2 * FENCE);
}

static void launch(void) {
    i64 kernel = read_number(), tensors = read_number(), count = tensors + read_number() + 1;
    i64 args[count + 2], table[count + 4];
    struct buffer buffers[tensors];
    for (struct buffer *b = buffers; b < buffers + tensors; b++) {
        b->bytes = read_number(), b->is_written = read_number(), b->contents = malloc(b->bytes + 1);
        require(b->contents && fread(b->contents, 1, b->bytes, stdin) == b->bytes, "read");
    }
    for (i64 k = tensors; k < count - 1; k++) args[k] = read_number();
    /* A batch of one, so that the code for batches runs too. */
    args[count] = args[count + 1] = 0; /* it has no workspace, and starts at its first kernel */
    table[0] = count, table[count + 3] = 0, table[1] = (i64)kernels[kernel], table[2] = count;
    for (i64 k = 0; k < count; k++) table[3 + k] = k;
    for (int run = 0; run < 4; run++) {
        for (i64 k = 0; k < tensors; k++) args[k] = (i64)place(&buffers[k], run & 1);
        args[count - 1] = run & 2 ? count_threads() : 1;
        i64 fault = refcompiler_batch(table, args);
        fwrite(&fault, sizeof fault, 1, stdout);
        for (i64 k = 0; k < tensors; k++) {
            if (buffers[k].is_written) fwrite((char *)args[k], 1, buffers[k].bytes, stdout);
            release(&buffers[k]);
        }
    }
    fflush(stdout);
    for (i64 k = 0; k < tensors; k++) free(buffers[k].contents);
}

int main(void) {
    refcompiler_run_tasks = refcompiler_share_tasks;
    refcompiler_openmp.parallel = each_thread;
    refcompiler_openmp.thread = which_thread;
    refcompiler_openmp.threads = count_threads;
    for (i64 left = read_number(); left; left--) launch();
    return 0;
}
