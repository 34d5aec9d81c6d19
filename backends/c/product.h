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

INLINE struct lookahead look_at(const f32 *source, i64 runs, i64 length, i64 stride) {
    i64 lines = (length + 15) / 16 + 1;
    return (struct lookahead){(const char *)source, lines, lines, 4 * stride - 64 * lines, runs * lines};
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
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum##r##v) : "v"(splat_f32xW(row##r[at])), "v"(columns[v]));
#define TILE_RESUME(r, v, name) sum##r##v += IN_MEMORY_xW(f32xW, sums + r * PANEL + v * W);
#define TILE_STORE(r, v, name) IN_MEMORY_xW(f32xW, sums + r * PANEL + v * W) = sum##r##v;

/* sums[r][n] (+)= the sum over s < runs and k < length of rows[r][s * gap + k * step] * panel[s * length + k][n] */
OUTLINE void multiply_tile(f32 *restrict sums, int resume, const f32 *const *rows, i64 runs, i64 gap, i64 length, i64 step,
                           const f32 *restrict panel, struct lookahead *next) {
    const f32 *row0 = rows[0], *row1 = rows[1], *row2 = rows[2], *row3 = rows[3], *row4 = rows[4], *row5 = rows[5];
    struct lookahead ahead = *next;
    TILE(TILE_DECLARE)
    for (i64 s = 0; s < runs; s++)
        for (i64 k = length, at = s * gap; k; k--, at += step, panel += PANEL) {
            f32xW columns[TILE_VECTORS];
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) columns[v] = IN_MEMORY_xW(f32xW, panel + v * W);
            TILE(TILE_MULTIPLY)
            if (!(k & 3) && ahead.lines) {
                __builtin_prefetch(ahead.at, 0, 2);
                ahead.at += 64, ahead.lines--;
                if (!--ahead.left) ahead.at += next->stride, ahead.left = next->run;
            }
        }
    if (resume) { TILE(TILE_RESUME) }
    TILE(TILE_STORE)
    next->at = ahead.at, next->left = ahead.left, next->lines = ahead.lines;
}
