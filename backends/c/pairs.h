/* The micro-kernels of a bf16 matrix product, on processors that multiply pairs of such numbers.

   Both operands are cut into *squares* of 16 vectors, each of 16 pairs. In one of the right operand, a vector is a
   column, and runs along the depth. In one of the left, a vector is a step of the depth, and runs down the rows. So
   the right operand, which is the large one, is never transposed. Subnormal numbers count as zero, as in the library. */

INLINE i32x16 pairs_at(const u16 *p) { return IN_MEMORY_x16(i32x16, p); }
INLINE i32x16 to_pairs(f32x16 first, f32x16 second) {
    i32x16 pairs;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
    return pairs;
}

OUTLINE void transpose_squares(i32x16 *squares, i64 count) {
    for (; count--; squares += 16) {
        i32x16 rows[16];
        UNROLL for (int l = 0; l < 16; l++) rows[l] = squares[l];
        transpose_i32x16(rows);
        UNROLL for (int l = 0; l < 16; l++) squares[l] = rows[l];
    }
}

/* Memory to fetch meanwhile: this many lines at each step. */
struct upcoming { const char *at; i64 lines; };
#define FETCH(next) for (i64 line = 0; line < (next)->lines; line++, (next)->at += 64) __builtin_prefetch((next)->at, 0, 2)

/* sums[h][c] is column c of 32, in the rows of half h. With AMX they are in its registers until they are finished.
   add_squares takes `count` steps, and `right` has that many squares for each half. */
#if HAS_TILES
#define AMX_LOAD(t, p) __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #t ::"r"(p), "r"(64ll) : "memory")
#define AMX_SAVE(t, p) __asm__ volatile("tilestored %%tmm" #t ", (%0,%1,1)" ::"r"(p), "r"(64ll) : "memory")
#define AMX_ADD(t, columns, rows) __asm__ volatile("tdpbf16ps %tmm" #rows ", %tmm" #columns ", %tmm" #t)
INLINE void begin_pairs(void) {
    static const struct { u8 palette, unused[15]; u16 bytes[16]; u8 rows[16]; } shapes = {1, {0}, {[0 ... 7] = 64}, {[0 ... 7] = 16}};
    __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
}
INLINE void end_pairs(void) { __asm__ volatile("tilerelease"); }
INLINE void clear_sums(f32x16 sums[2][32]) { __asm__ volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3"); }
INLINE void add_squares(f32x16 sums[2][32], const i32x16 *left, i64 left_apart, const i32x16 *right, i64 count, int halves,
                        struct upcoming *next) {
    for (i64 s = 0; s < count; s++) {
        AMX_LOAD(4, right + 16 * s); AMX_LOAD(6, left + 16 * s); AMX_ADD(0, 4, 6);
        AMX_LOAD(5, right + 16 * (count + s)); AMX_ADD(1, 5, 6);
        if (halves > 1) { AMX_LOAD(7, left + 16 * (left_apart + s)); AMX_ADD(2, 4, 7); AMX_ADD(3, 5, 7); }
        FETCH(next);
    }
}
INLINE void settle_sums(f32x16 sums[2][32], int halves) {
    AMX_SAVE(0, sums[0]); AMX_SAVE(1, sums[0] + 16);
    if (halves > 1) { AMX_SAVE(2, sums[1]); AMX_SAVE(3, sums[1] + 16); }
}
#else
INLINE void begin_pairs(void) {}
INLINE void end_pairs(void) {}
INLINE void clear_sums(f32x16 sums[2][32]) { __builtin_memset(sums, 0, 64 * 64); }
INLINE void add_squares(f32x16 sums[2][32], const i32x16 *left, i64 left_apart, const i32x16 *right, i64 count, int halves,
                        struct upcoming *next) {
    const int together = 16 / halves;
    for (int first = 0; first < 32; first += together) {
        f32x16 totals[2][16];
        const i32 *columns = (const i32 *)(right + first / 16 * 16 * count + first % 16);
        UNROLL for (int h = 0; h < halves; h++) UNROLL for (int c = 0; c < together; c++) totals[h][c] = sums[h][first + c];
        for (i64 s = 0; s < count; s++) {
            for (i64 k = 0; k < 16; k++)
                UNROLL for (int c = 0; c < together; c++) {
                    i32x16 pair = splat_i32x16(columns[256 * s + 16 * c + k]);
                    UNROLL for (int h = 0; h < halves; h++)
                        __asm__("vdpbf16ps %2, %1, %0" : "+v"(totals[h][c]) : "v"(left[16 * (h * left_apart + s) + k]), "v"(pair));
                }
            if (!first) FETCH(next);
        }
        UNROLL for (int h = 0; h < halves; h++) UNROLL for (int c = 0; c < together; c++) sums[h][first + c] = totals[h][c];
    }
}
INLINE void settle_sums(f32x16 sums[2][32], int halves) {}
#endif

/* results[r][c] */
INLINE void finish_sums(f32 *results, f32x16 sums[2][32], int halves) {
    settle_sums(sums, halves);
    for (int square = 0; square < 2 * halves; square++)
        store_transposed_x16(results + square / 2 * 16 * 32 + square % 2 * 16, sums[square / 2] + square % 2 * 16, 32);
}

/* All of that, for 32 rows and the whole depth. */
OUTLINE void multiply_squares(f32 *results, const i32x16 *left, const i32x16 *right, i64 count, struct upcoming *given) {
    f32x16 sums[2][32];
    struct upcoming next = *given;
    clear_sums(sums);
    add_squares(sums, left, count, right, count, 2, &next);
    given->at = next.at;
    finish_sums(results, sums, 2);
}
