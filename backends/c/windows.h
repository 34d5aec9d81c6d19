/* The micro-kernels of a float32 product whose operands are both read where they lie, as a convolution's windows are.

   A table for each operand says where its terms lie, so the sum may run over any number of axes, with any strides.
   The tile is that of product.h, or its first four rows. */

#define BYTES_ON(p, bytes) ((const f32 *)((const char *)(p) + (bytes)))
#define WINDOW_MULTIPLY(r, v, name) if (r < height) { TILE_ADD(r, v, *BYTES_ON(row##r, at)) }
#define MULTIPLY_WINDOW(rows_in_tile, n, is_ragged)                                                         \
    OUTLINE void multiply_window_##rows_in_tile##_##n##_##is_ragged(                                        \
        f32 *restrict sums, i64 pitch, int resume, const f32 *const *rows, const f32 *panel, lanes last,    \
        const struct term *term, const struct term *end) {                                                  \
        enum { vectors = n, height = rows_in_tile, count = rows_in_tile };                                  \
        TILE_BEGIN(rows)                                                                                    \
        _Pragma("GCC unroll 2") for (; term < end; term++) {                                                \
            i64 at = term->left;                                                                            \
            f32xW columns[TILE_VECTORS];                                                                    \
            UNROLL for (int v = 0; v < vectors; v++)                                                        \
                columns[v] = load_f32xW(BYTES_ON(panel, term->right) + v * W, is_ragged && v == vectors - 1 ? last : ALL_xW); \
            TILE(WINDOW_MULTIPLY)                                                                           \
        }                                                                                                   \
        TILE_END                                                                                            \
    }
#define MULTIPLY_WINDOWS(n) MULTIPLY_WINDOW(6, n, 0) MULTIPLY_WINDOW(6, n, 1) MULTIPLY_WINDOW(4, n, 0) MULTIPLY_WINDOW(4, n, 1)
#define WINDOWS_OF(n) {{multiply_window_6_##n##_0, multiply_window_6_##n##_1}, {multiply_window_4_##n##_0, multiply_window_4_##n##_1}}

struct term {
    i64 left, right; /* in bytes */
};

MULTIPLY_WINDOWS(1)
MULTIPLY_WINDOWS(2)
#if W == 16
MULTIPLY_WINDOWS(3)
MULTIPLY_WINDOWS(4)
#endif

/* sums[r][n] (+)= the sum over the terms of rows[r][left] * panels[n / PANEL][right + n % PANEL]. What the terms take of
   one panel stays in cache while all the rows pass it. `rows` and `sums` have room for a whole last tile. */
OUTLINE void multiply_windows(f32 *sums, i64 pitch, int resume, const f32 *const *rows, i64 count, const f32 *const *panels,
                              i64 columns, const struct term *terms, i64 depth) {
    static __typeof__(multiply_window_6_1_0) *const tiles[][2][2] = {
        WINDOWS_OF(1), WINDOWS_OF(2),
#if W == 16
        WINDOWS_OF(3), WINDOWS_OF(4),
#endif
    };
    for (i64 n = 0; n < columns; n += PANEL) {
        i64 width = min_index(columns - n, PANEL), vectors = (width + W - 1) / W;
        lanes last = first_xW(width - (vectors - 1) * W);
        /* Eight rows are two tiles of four, since one of two would wait for its own sums. */
        for (i64 r = 0, height; r < count; r += height) {
            height = count - r <= 4 || count - r == 7 || count - r == 8 ? 4 : TILE_ROWS;
            tiles[vectors - 1][height == 4][width % W != 0](sums + r * pitch + n, pitch, resume, rows + r, panels[n / PANEL], last,
                                                           terms, terms + depth);
        }
    }
}
