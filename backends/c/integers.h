/* What the micro-kernel for small integers needs, on vectors of W lanes. It takes AVX2 at least.

   A lane holds a *word*: four bytes of one column. A *chunk* is 16 bytes of a vector. */

#define CHUNKS_xW (W / 4)
#define KEEP_ORDER(x) __asm__ volatile("" : "+v"(x)) /* or the compiler would finish one row before the next */
typedef u16 unsigned_pairsxW __attribute__((vector_size(4 * W)));

/* A vector whose chunk q is from[q * pitch]. */
INLINE i32xW join_chunks_xW(const void *const *from, int pitch) {
    typedef const char chunk[16];
    i32xW r;
    __asm__("vmovdqu %1, %x0" : "=x"(r) : "m"(*(chunk *)from[0]));
#if W == 8
    __asm__("vinserti128 $1, %2, %1, %0" : "=x"(r) : "x"(r), "m"(*(chunk *)from[pitch]));
#elif W == 16
    __asm__("vinserti32x4 $1, %1, %0, %0" : "+v"(r) : "m"(*(chunk *)from[pitch]));
    __asm__("vinserti32x4 $2, %1, %0, %0" : "+v"(r) : "m"(*(chunk *)from[2 * pitch]));
    __asm__("vinserti32x4 $3, %1, %0, %0" : "+v"(r) : "m"(*(chunk *)from[3 * pitch]));
#endif
    return r;
}

/* Within each chunk, interleaves the elements of four vectors. The suffixes give their size, and twice that. */
#define INTERLEAVE_xW(to, from, single, twice)                                                              \
    {                                                                                                       \
        i32xW a = join_chunks_xW(from, 4), b = join_chunks_xW(from + 1, 4);                                 \
        i32xW c = join_chunks_xW(from + 2, 4), d = join_chunks_xW(from + 3, 4);                             \
        i32xW low_ab = INSTRUCTION_xW("vpunpckl" single, a, b), high_ab = INSTRUCTION_xW("vpunpckh" single, a, b); \
        i32xW low_cd = INSTRUCTION_xW("vpunpckl" single, c, d), high_cd = INSTRUCTION_xW("vpunpckh" single, c, d); \
        to[0] = INSTRUCTION_xW("vpunpckl" twice, low_ab, low_cd);                                           \
        to[1] = INSTRUCTION_xW("vpunpckh" twice, low_ab, low_cd);                                           \
        to[2] = INSTRUCTION_xW("vpunpckl" twice, high_ab, high_cd);                                         \
        to[3] = INSTRUCTION_xW("vpunpckh" twice, high_ab, high_cd);                                         \
    }

/* columns[l] points to 16 bytes of a column. Lane l of words[j] gets its word j. */
INLINE void words_along_depth_xW(i32xW *words, const void *const *columns) { INTERLEAVE_xW(words, columns, "dq", "qdq") }

/* rows[k] points to a byte of each of 16 columns, for k < W. The four vectors of `words` get the words of all those
   columns for rows 0 to 3, then for rows 4 to 7, and so on. */
INLINE void words_along_columns_xW(i32xW *words, const void *const *rows) {
    i32xW quarters[4]; /* chunk q of quarters[j] has the columns from 4 * j on, and the rows from 4 * q on */
    INTERLEAVE_xW(quarters, rows, "bw", "wd")
    UNROLL for (int bit = 1; bit < CHUNKS_xW; bit *= 2) {
        i32xW low = lane_xW() + ((lane_xW() & 4 * bit) != 0 & (W - 4 * bit)), high = low + 4 * bit;
        UNROLL for (int j = 0; j < 4; j++) if (!(j & bit)) {
            i32xW a = quarters[j], b = quarters[j + bit];
            quarters[j] = SHUFFLE_xW(i32xW, a, b, low), quarters[j + bit] = SHUFFLE_xW(i32xW, a, b, high);
        }
    }
    UNROLL for (int j = 0; j < 4; j++) words[j % CHUNKS_xW * (4 / CHUNKS_xW) + j / CHUNKS_xW] = quarters[j];
}

/* The field of each byte, as an unsigned byte. */
INLINE i32xW narrow_fields_xW(i32xW words, int shift, int bits) {
    return (i32xW)((u32xW)words >> shift) & ((1 << bits) - 1) * 0x01010101;
}

/* The field of each 16-bit half, as a 16-bit number. */
INLINE i32xW wide_fields_xW(i32xW words, int shift, int bits, int is_signed) {
    unsigned_pairsxW at_top = (unsigned_pairsxW)words << (16 - shift - bits);
    return is_signed ? (i32xW)((pairsxW)at_top >> (16 - bits)) : (i32xW)(at_top >> (16 - bits));
}

INLINE i32xW same_word_xW(const void *p) {
    return splat_i32xW(((const struct __attribute__((packed, may_alias)) { i32 word; } *)p)->word);
}

/* products[r] gets, in each lane, the sum over k < count of the four unsigned bytes of fields[k] times four signed codes
   of row r, for up to four rows. Up to eight fields of up to 15 keep the 16-bit sums from overflowing. The rows take turns, so that no
   addition waits for the one before. */
INLINE void multiply_narrow_xW(f32xW *products, int rows, const i32xW *fields, int count, const i8 *codes) {
    pairsxW sums[4] = {0};
    UNROLL for (int k = 0; k < count; k++)
        UNROLL for (int r = 0; r < rows; r++) {
            sums[r] += (pairsxW)INSTRUCTION_xW("vpmaddubsw", fields[k], same_word_xW(codes + 4 * (r * count + k)));
            if (rows > 1) KEEP_ORDER(sums[r]);
        }
    UNROLL for (int r = 0; r < rows; r++)
        products[r] = __builtin_convertvector(INSTRUCTION_xW("vpmaddwd", (i32xW)sums[r], splat_i32xW(0x10001)), f32xW);
}

/* The same for 16-bit fields and codes, two in each lane. */
INLINE void multiply_wide_xW(f32xW *products, int rows, const i32xW *fields, int count, const i16 *codes) {
    i32xW sums[4] = {0};
    UNROLL for (int k = 0; k < count; k++)
        UNROLL for (int r = 0; r < rows; r++) {
            sums[r] += INSTRUCTION_xW("vpmaddwd", fields[k], same_word_xW(codes + 2 * (r * count + k)));
            if (rows > 1) KEEP_ORDER(sums[r]);
        }
    UNROLL for (int r = 0; r < rows; r++) products[r] = __builtin_convertvector(sums[r], f32xW);
}
