/* The micro-kernels of a float32 matrix product, on vectors of W lanes, which is the processor's full width.

   One operand is copied into a *panel* of PANEL columns, so that it streams from cache. The other is read where it
   lies, TILE_ROWS rows at a time. The tile of results stays in registers while the products are summed. */

#define TILE_ROWS 6
#define TILE_VECTORS (W == 16 ? 4 : 2)
#define PANEL (TILE_VECTORS * W)

/* The memory that the next panel or rows come from. Tiles fetch it two lines at a time while they compute. */
struct lookahead {
    const char *at;
    i64 left, run, stride, lines; /* lines left in this run and in each, bytes between runs, and lines left in all */
};

INLINE struct lookahead look_at(const void *source, i64 runs, i64 length, i64 stride, i64 itemsize) {
    i64 lines = (length * itemsize + 191) / 128 * 2;
    return (struct lookahead){source, lines, lines, itemsize * stride - 64 * lines, runs * lines};
}

/* panel[k][n] = source[k * stride + n] */
OUTLINE void pack_along(f32 *restrict panel, const f32 *source, i64 depth, i64 columns, i64 stride) {
    for (i64 k = 0; k < depth; k++)
        UNROLL for (int n = 0; n < PANEL; n += W) {
            const f32 *from = source + k * stride + n;
            f32xW x = columns >= PANEL ? load_f32xW(from, ALL_xW) : load_f32xW(from, first_xW(max_index(columns - n, 0)));
            store_f32xW(panel + k * PANEL + n, x, ALL_xW);
        }
}

/* panel[k][n] = source[n * stride + k]. It may write up to W rows past `depth`. */
OUTLINE void pack_across(f32 *restrict panel, const f32 *source, i64 depth, i64 columns, i64 stride) {
    for (i64 n = 0; n < PANEL; n += W)
        for (i64 k = 0; k < depth; k += W) {
            f32xW square[W];
            lanes on = first_xW(depth - k);
            UNROLL for (int l = 0; l < W; l++) square[l] = load_f32xW(source + min_index(n + l, columns - 1) * stride + k, on);
            transpose_f32xW(square);
            UNROLL for (int l = 0; l < W; l++) store_f32xW(panel + (k + l) * PANEL + n, square[l], ALL_xW);
        }
}

/* The rows of each tile side by side: tiles[t][k][r] = source[k * stride + t * TILE_ROWS + r]. A tile has 3 spare steps. */
OUTLINE void pack_tiles(f32 *restrict tiles, const f32 *source, i64 rows, i64 depth, i64 stride) {
    for (i64 from = 0; from < depth; from += 8)
        for (i64 r = 0; r < rows; r += TILE_ROWS)
            for (i64 k = from; k < min_index(from + 8, depth); k++) {
                f32 *to = tiles + r * (depth + 3) + k * TILE_ROWS;
                __builtin_prefetch(source + (k + 8) * stride + r, 0, 2);
                if (r + 8 <= rows) __builtin_memcpy(to, source + k * stride + r, 8 * sizeof(f32));
                else store_f32xW(to, load_f32xW(source + k * stride + r, first_xW(rows - r)), ALL_xW);
            }
}

/* The tile as X(row, vector, register). Left to choose the registers itself, GCC spills half of them. */
#if W == 16
#define TILE_ROW(X, r, a, b, c, d) X(r, 0, "zmm" #a) X(r, 1, "zmm" #b) X(r, 2, "zmm" #c) X(r, 3, "zmm" #d)
#else
#define TILE_ROW(X, r, a, b, c, d) X(r, 0, "ymm" #a) X(r, 1, "ymm" #b)
#endif
#define TILE(X)                                                                                             \
    TILE_ROW(X, 0, 0, 1, 12, 13) TILE_ROW(X, 1, 2, 3, 14, 15) TILE_ROW(X, 2, 4, 5, 16, 17)                  \
    TILE_ROW(X, 3, 6, 7, 18, 19) TILE_ROW(X, 4, 8, 9, 20, 21) TILE_ROW(X, 5, 10, 11, 22, 23)
#define TILE_DECLARE(r, v, name) register f32xW sum##r##v __asm__(name) = {0};
#define TILE_ADD(instruction, r, v, left)                                                                   \
    if (v < vectors) __asm__ volatile(instruction " %2, %1, %0" : "+v"(sum##r##v) : "v"(splat_f32xW(left)), "v"(columns[v]));
#define TILE_MULTIPLY(r, v, name) TILE_ADD("vfmadd231ps", r, v, row##r[at])
#define TILE_RESUME(r, v, name) if (v < vectors && r < count) sum##r##v += IN_MEMORY_xW(f32xW, sums + r * pitch + v * W);
#define TILE_STORE(r, v, name) if (v < vectors && r < count) IN_MEMORY_xW(f32xW, sums + r * pitch + v * W) = sum##r##v;
#define TILE_BEGIN(rows)                                                                                    \
    const f32 *row0 = (rows)[0], *row1 = (rows)[1], *row2 = (rows)[2], *row3 = (rows)[3], *row4 = (rows)[4], *row5 = (rows)[5]; \
    TILE(TILE_DECLARE)
#define TILE_STEP                                                                                           \
    f32xW columns[TILE_VECTORS];                                                                            \
    UNROLL for (int v = 0; v < vectors; v++) columns[v] = IN_MEMORY_xW(f32xW, panel + v * W);               \
    TILE(TILE_MULTIPLY)
#define TILE_END                                                                                            \
    if (resume) { TILE(TILE_RESUME) }                                                                       \
    TILE(TILE_STORE)

/* sums[r][n] (+)= the sum over k < length of rows[r][k * step] * panel[k][n], for the first few vectors of the panel. */
#define MULTIPLY_TILE(n)                                                                                    \
    OUTLINE void multiply_tile_##n(f32 *restrict sums, int resume, const f32 *const *rows, i64 length, i64 step, \
                                   const f32 *restrict panel, struct lookahead *next) {                     \
        enum { vectors = n, count = TILE_ROWS, pitch = PANEL };                                             \
        struct lookahead ahead = *next;                                                                     \
        TILE_BEGIN(rows)                                                                                    \
        i64 k = length, at = 0;                                                                             \
        for (; k >= 4; k -= 4) {                                                                            \
            UNROLL for (int copy = 0; copy < 4; copy++, at += step, panel += PANEL) { TILE_STEP }           \
            if (ahead.lines > 0) {                                                                          \
                __builtin_prefetch(ahead.at, 0, 2), __builtin_prefetch(ahead.at + 64, 0, 2);                \
                ahead.at += 128, ahead.lines -= 2;                                                          \
                if (!(ahead.left -= 2)) ahead.at += ahead.stride, ahead.left = ahead.run;                   \
            }                                                                                               \
        }                                                                                                   \
        for (; k; k--, at += step, panel += PANEL) { TILE_STEP }                                            \
        TILE_END                                                                                            \
        next->at = ahead.at, next->left = ahead.left, next->lines = ahead.lines;                            \
    }
MULTIPLY_TILE(1)
MULTIPLY_TILE(2)
#if W == 16
MULTIPLY_TILE(3)
MULTIPLY_TILE(4)
#endif

/* The same for `count` rows and the first few vectors of a panel whose rows lie `stride` apart. Meanwhile it fetches
   `pace` bytes from `next` on at each step. */
#define MULTIPLY_VECTORS(n)                                                                                 \
    OUTLINE void multiply_vectors_##n(f32 *restrict sums, i64 pitch, int resume, const f32 *const *rows, i64 count, i64 at, \
                                      i64 length, i64 step, const f32 *panel, i64 stride, const char *next, i64 pace) { \
        enum { vectors = n };                                                                               \
        TILE_BEGIN(rows)                                                                                    \
        for (; length > 0; length--, at += step, panel += stride, next += pace) {                           \
            TILE_STEP                                                                                       \
            __builtin_prefetch(next, 0, 2);                                                                 \
        }                                                                                                   \
        TILE_END                                                                                            \
    }
MULTIPLY_VECTORS(1)
MULTIPLY_VECTORS(2)
#if W == 16
MULTIPLY_VECTORS(3)
MULTIPLY_VECTORS(4)
#define MULTIPLY_COLUMNS(n) (n <= W ? multiply_vectors_1 : n <= 2 * W ? multiply_vectors_2 : n <= 3 * W ? multiply_vectors_3 : multiply_vectors_4)
#else
#define MULTIPLY_COLUMNS(n) (n <= W ? multiply_vectors_1 : multiply_vectors_2)
#endif

/* Columns from `low` to `high` of a block of rows, summed from `first` to `end`. A panel is `depth` deep. A slice of it
   stays in the first cache while the rows pass it, and they fetch the next slice. */
#define SLICE (W == 16 ? 64 : 256)
OUTLINE void multiply_block(f32 *sums, i64 pitch, int resume, const f32 *const *rows, i64 count, i64 step, const f32 *panels,
                            i64 depth, i64 low, i64 high, i64 first, i64 end) {
    i64 pace = min_index((4 * PANEL * TILE_ROWS + count - 1) / count, 64);
    for (i64 n = low; n < high; n += PANEL)
        for (i64 k = first, length; k == first || k < end; k += max_index(length, 1)) {
            length = end - k < 2 * SLICE ? end - k : SLICE;
            const f32 *panel = panels + n * depth + k * PANEL;
            const char *next = (const char *)(panel + length * PANEL);
            for (i64 r = 0; r < count; r += TILE_ROWS, next += pace * length)
                MULTIPLY_COLUMNS(high - n)(sums + r * pitch + n, pitch, resume || k != first, rows + r, count - r, k * step,
                                           length, step, panel, PANEL, next, pace);
        }
}

/* totals[j][n] += the sum over r < count of left[r][j] * right[r][n], for j from `low` to `high`. */
OUTLINE void add_across(f32 *totals, i64 pitch, i64 columns, const f32 *left, i64 step, const f32 *right, i64 stride,
                        i64 count, i64 low, i64 high) {
    i64 pace = min_index((4 * pitch * TILE_ROWS + count - 1) / count, 64);
    for (i64 n = 0; n < columns; n += PANEL)
        for (i64 j = low; j < high; j += TILE_ROWS) {
            const f32 *rows[TILE_ROWS];
            UNROLL for (int r = 0; r < TILE_ROWS; r++) rows[r] = left + min_index(j + r, high - 1);
            MULTIPLY_COLUMNS(columns - n)(totals + j * pitch + n, pitch, 1, rows, high - j, 0, count, step, right + n, stride,
                                          (const char *)(totals + (j + TILE_ROWS) * pitch), pace);
        }
}

#define FLUSH_TO_ZERO 0x8000 /* bits of x86's MXCSR register */
#define UNDERFLOWED 0x10

/* Makes results that would be subnormal zero, and returns what undoes that. */
INLINE u32 flush_subnormals(void) {
    u32 before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr((before | FLUSH_TO_ZERO) & ~UNDERFLOWED);
    return before;
}
INLINE void restore_rounding(u32 before) { __builtin_ia32_ldmxcsr(before); }

INLINE void keep_subnormals(void) { __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() & ~FLUSH_TO_ZERO); }

/* Whether something has been flushed, and one of these sums is so small that it may miss it. */
OUTLINE i32 misses_flushed_terms(const f32 *sums, i64 rows, i64 columns, i64 pitch) {
    if ((__builtin_ia32_stmxcsr() & (FLUSH_TO_ZERO | UNDERFLOWED)) != (FLUSH_TO_ZERO | UNDERFLOWED)) return 0;
    i32 found = 0;
    for (i64 r = 0; r < rows; r++)
        for (i64 k = 0; k < columns; k++) found |= __builtin_fabsf(sums[r * pitch + k]) < 0x1p-70f;
    return found;
}

OUTLINE i32 all_below(const f32 *p, i64 count, f32 limit) {
    i32xW holds = ~(i32xW){0};
    for (i64 k = 0; k < count; k += W) holds &= (IN_MEMORY_xW(i32xW, p + k) & 0x7fffffff) < bits_f32(limit);
    return lanes_xW(holds) == ALL_xW;
}
