/* The inner loops of a float32 matrix product, on vectors of W lanes, which is the processor's full width.

   One operand is copied into a *panel* of PANEL columns, so that it streams from cache. The other is read where it
   lies, TILE_ROWS rows at a time. The tile of results stays in registers while the products are summed. */

#define TILE_ROWS 6
#define TILE_VECTORS (W == 16 ? 4 : 2)
#define PANEL (TILE_VECTORS * W)

/* The memory that the next panel will be copied from. Tiles fetch it a line at a time while they compute. */
struct lookahead {
    const char *at;
    i64 left, run, stride, lines; /* lines left in this run and in each, bytes between runs, and lines left in all */
};

INLINE struct lookahead look_at(const void *source, i64 runs, i64 length, i64 stride, i64 itemsize) {
    i64 lines = (length * itemsize + 63) / 64 + 1;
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
#define TILE_MULTIPLY(r, v, name)                                                                           \
    if (v < vectors)                                                                                        \
        __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum##r##v) : "v"(splat_f32xW(row##r[at])), "v"(columns[v]));
#define TILE_RESUME(r, v, name) if (v < vectors) sum##r##v += IN_MEMORY_xW(f32xW, sums + r * pitch + v * W);
#define TILE_STORE(r, v, name) if (v < vectors) IN_MEMORY_xW(f32xW, sums + r * pitch + v * W) = sum##r##v;

/* sums[r][n] (+)= the sum over s < runs and k < length of rows[r][from + s * gap + k * step] * panel[s * length + k][n],
   for the first `vectors` vectors of the panel. */
INLINE void tile_loops(f32 *restrict sums, i64 pitch, int resume, const f32 *const *rows, i64 from, i64 runs, i64 gap,
                       i64 length, i64 step, const f32 *restrict panel, struct lookahead *ahead, int vectors) {
    const f32 *row0 = rows[0], *row1 = rows[1], *row2 = rows[2], *row3 = rows[3], *row4 = rows[4], *row5 = rows[5];
    TILE(TILE_DECLARE)
    for (i64 s = 0; s < runs; s++)
        for (i64 k = length, at = from + s * gap; k; k--, at += step, panel += PANEL) {
            f32xW columns[TILE_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) columns[v] = IN_MEMORY_xW(f32xW, panel + v * W);
            TILE(TILE_MULTIPLY)
            if (ahead && !(k & 3) && ahead->lines) {
                __builtin_prefetch(ahead->at, 0, 2);
                ahead->at += 64, ahead->lines--;
                if (!--ahead->left) ahead->at += ahead->stride, ahead->left = ahead->run;
            }
        }
    if (resume) { TILE(TILE_RESUME) }
    TILE(TILE_STORE)
}

OUTLINE void multiply_tile(f32 *restrict sums, int resume, const f32 *const *rows, i64 runs, i64 gap, i64 length, i64 step,
                           const f32 *restrict panel, struct lookahead *next) {
    struct lookahead ahead = *next;
    tile_loops(sums, PANEL, resume, rows, 0, runs, gap, length, step, panel, &ahead, TILE_VECTORS);
    next->at = ahead.at, next->left = ahead.left, next->lines = ahead.lines;
}

/* A slice of a panel stays in the first cache while `count` rows pass it, and the rows fetch the next slice. */
#define SLICE (W == 16 ? 64 : 256)
#define MULTIPLY_SLICE(vectors)                                                                             \
    OUTLINE void multiply_slice_##vectors(f32 *sums, i64 pitch, int resume, const f32 *const *rows, i64 count, i64 from, \
                                          i64 length, i64 step, const f32 *panel) {                         \
        const char *next = (const char *)(panel + length * PANEL);                                          \
        for (i64 r = 0; r < count; r += TILE_ROWS) {                                                        \
            for (int line = 0; line < 32; line++, next += 64) __builtin_prefetch(next, 0, 2);               \
            tile_loops(sums + r * pitch, pitch, resume, rows + r, from, 1, 0, length, step, panel, 0, vectors); \
        }                                                                                                   \
    }
MULTIPLY_SLICE(1)
MULTIPLY_SLICE(2)
#if W == 16
MULTIPLY_SLICE(3)
MULTIPLY_SLICE(4)
#else
#define multiply_slice_3 multiply_slice_2
#define multiply_slice_4 multiply_slice_2
#endif

/* Columns from `low` to `high` of a block of rows, summed from `first` to `end`. A panel is `depth` deep. */
INLINE void multiply_block(f32 *sums, i64 pitch, const f32 *const *rows, i64 count, i64 step, const f32 *panels, i64 depth,
                           i64 low, i64 high, i64 first, i64 end) {
    for (i64 n = low; n < high; n += PANEL)
        for (i64 k = first, length; k == first || k < end; k += max_index(length, 1)) {
            length = end - k < 2 * SLICE ? end - k : SLICE;
            i64 left = high - n;
            (left <= W ? multiply_slice_1 : left <= 2 * W ? multiply_slice_2 : left <= 3 * W ? multiply_slice_3 : multiply_slice_4)(
                sums + n, pitch, k != first, rows, count, k * step, length, step, panels + n * depth + k * PANEL);
        }
}

OUTLINE i32 all_below(const f32 *p, i64 count, f32 limit) {
    i32xW holds = ~(i32xW){0};
    for (i64 k = 0; k < count; k += W) holds &= (IN_MEMORY_xW(i32xW, p + k) & 0x7fffffff) < bits_f32(limit);
    return lanes_xW(holds) == ALL_xW;
}
