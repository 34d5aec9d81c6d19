/* The micro-kernels of a product whose operands are both read where they lie, as a convolution's windows are.

   A table for each operand says where its terms lie, so the sum may run over any number of axes, with any strides.
   The tile is that of product.h, or its first four rows. A term is a float32 number, or a pair of bf16 numbers, which
   is moved as if it were one. So only the instruction that multiplies differs. */

struct term {
    i64 left, right; /* in bytes */
};
typedef f32 loose_f32 __attribute__((aligned(2), may_alias));

#define BYTES_ON(p, bytes) ((const loose_f32 *)((const char *)(p) + (bytes)))
#define ADD_TERM_windows(r, v, name) if (r < height) { TILE_ADD("vfmadd231ps", r, v, *BYTES_ON(row##r, at)) }
#define ADD_TERM_paired_windows(r, v, name) if (r < height) { TILE_ADD("vdpbf16ps", r, v, *BYTES_ON(row##r, at)) }
#define DEFINE_TILE(kind, rows_in_tile, n, is_ragged)                                                       \
    OUTLINE void kind##_##rows_in_tile##_##n##_##is_ragged(                                                 \
        f32 *restrict sums, i64 pitch, int resume, const f32 *const *rows, const f32 *panel, lanes last,    \
        const struct term *term, const struct term *end) {                                                  \
        enum { vectors = n, height = rows_in_tile, count = rows_in_tile };                                  \
        TILE_BEGIN(rows)                                                                                    \
        _Pragma("GCC unroll 2") for (; term < end; term++) {                                                \
            i64 at = term->left;                                                                            \
            f32xW columns[TILE_VECTORS];                                                                    \
            UNROLL for (int v = 0; v < vectors; v++)                                                        \
                columns[v] = load_f32xW(BYTES_ON(panel, term->right) + v * W, is_ragged && v == vectors - 1 ? last : ALL_xW); \
            TILE(ADD_TERM_##kind)                                                                           \
        }                                                                                                   \
        TILE_END                                                                                            \
    }
#define DEFINE_TILES(kind, n) \
    DEFINE_TILE(kind, 6, n, 0) DEFINE_TILE(kind, 6, n, 1) DEFINE_TILE(kind, 4, n, 0) DEFINE_TILE(kind, 4, n, 1)
#define NAME_TILES(kind, n) {{kind##_6_##n##_0, kind##_6_##n##_1}, {kind##_4_##n##_0, kind##_4_##n##_1}},
#if W == 16
#define FOR_EACH_COUNT_OF_VECTORS(X, kind) X(kind, 1) X(kind, 2) X(kind, 3) X(kind, 4)
#else
#define FOR_EACH_COUNT_OF_VECTORS(X, kind) X(kind, 1) X(kind, 2)
#endif

/* sums[r][n] (+)= the sum over the terms of rows[r][left] * panels[n / PANEL][right + n % PANEL]. What the terms take of
   one panel stays in cache while all the rows pass it. `rows` and `sums` have room for a whole last tile. */
#define DEFINE_MULTIPLY(kind)                                                                               \
    FOR_EACH_COUNT_OF_VECTORS(DEFINE_TILES, kind)                                                           \
    OUTLINE void multiply_##kind(f32 *sums, i64 pitch, int resume, const f32 *const *rows, i64 count,       \
                                 const f32 *const *panels, i64 columns, const struct term *terms, i64 depth) { \
        static __typeof__(kind##_6_1_0) *const tiles[][2][2] = {FOR_EACH_COUNT_OF_VECTORS(NAME_TILES, kind)}; \
        for (i64 n = 0; n < columns; n += PANEL) {                                                          \
            i64 width = min_index(columns - n, PANEL), vectors = (width + W - 1) / W;                       \
            lanes last = first_xW(width - (vectors - 1) * W);                                               \
            /* Eight rows are two tiles of four, since one of two would wait for its own sums. */           \
            for (i64 r = 0, height; r < count; r += height) {                                               \
                height = count - r <= 4 || count - r == 7 || count - r == 8 ? 4 : TILE_ROWS;                \
                tiles[vectors - 1][height == 4][width % W != 0](sums + r * pitch + n, pitch, resume, rows + r, \
                                                               panels[n / PANEL], last, terms, terms + depth); \
            }                                                                                               \
        }                                                                                                   \
    }
DEFINE_MULTIPLY(windows)
