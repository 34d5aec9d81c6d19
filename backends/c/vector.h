/* Vectors of W lanes. The builder pastes this in once for each width in use, with the number in place of W.

   Arithmetic happens in four types: f32, f64, i32 and i64. A bool is an i32 lane of all ones or all zeros.
   Inline assembly stands in for intrinsics, whose headers take longer to compile than our kernels do. */

typedef f32 f32xW __attribute__((vector_size(4 * W)));
typedef f64 f64xW __attribute__((vector_size(8 * W)));
typedef i32 i32xW __attribute__((vector_size(4 * W)));
typedef i64 i64xW __attribute__((vector_size(8 * W)));
typedef u32 u32xW __attribute__((vector_size(4 * W)));

/* A vector in memory, at any address. */
#define IN_MEMORY_xW(V, p) (((struct __attribute__((packed, may_alias)) { V v; } *)(p))->v)
#define INSTRUCTION_xW(name, a, b) ({ i32xW r_; __asm__(name " %2, %1, %0" : "=v"(r_) : "v"(a), "v"(b)); r_; })
#define ALL_xW ((lanes)((1ull << W) - 1))

INLINE lanes first_xW(i64 count) { return count >= W ? ALL_xW : (1u << count) - 1; }
INLINE i32xW lane_xW(void) { return (i32xW){LANE_NUMBERS_xW}; }
INLINE i32xW mask_xW(lanes on) { return ((i32xW){0} + (i32)on & 1 << lane_xW()) != 0; }

INLINE lanes lanes_xW(i32xW mask) {
    lanes on = 0;
#if HAS_AVX512
    __asm__("vpmovd2m %1, %0" : "=k"(on) : "v"(mask));
#elif HAS_AVX2
    __asm__("vmovmskps %1, %0" : "=r"(on) : "x"(mask));
#else
    UNROLL for (int l = 0; l < W; l++) on |= (mask[l] & 1) << l;
#endif
    return on;
}

/* Lanes of `a` and then `b`, picked by number. */
#if defined(__clang__) && W == 16
#define SHUFFLE_xW(V, a, b, picks) ({ V r_ = a; __asm__("vpermt2d %2, %1, %0" : "+v"(r_) : "v"(picks), "v"(b)); r_; })
#elif defined(__clang__)
#define SHUFFLE_xW(V, a, b, picks) ({ V r_; UNROLL for (int l = 0; l < W; l++) r_[l] = (picks)[l] < W ? a[(picks)[l] % W] : b[(picks)[l] % W]; r_; })
#else
#define SHUFFLE_xW(V, a, b, picks) __builtin_shuffle(a, b, picks)
#endif

#define BASICS_xW(T, V, I)                                                                                  \
    INLINE V splat_##V(T x) { return x - (V){0}; }                                                          \
    INLINE V select_##V(i32xW mask, V a, V b) {                                                             \
        I wide = __builtin_convertvector(mask, I);                                                          \
        return (V)((wide & (I)a) | (~wide & (I)b));                                                         \
    }                                                                                                       \
    /* Each lane trades places with the one whose number differs in the bit `distance`. */                  \
    INLINE V swap_##V(V a, int distance) { return SHUFFLE_xW(V, a, a, __builtin_convertvector(lane_xW() ^ distance, I)); } \
    /* Lane l becomes the sum of all lanes of rows[l], for l < count, which is a power of two. */           \
    INLINE V sum_each_##V(V *rows, int count) {                                                             \
        UNROLL for (int bit = 1; bit < W; bit *= 2) {                                                       \
            i32xW upper = (lane_xW() & bit) != 0;                                                           \
            if (bit >= count) rows[0] += swap_##V(rows[0], bit);                                            \
            else UNROLL for (int k = 0; k < count; k += 2 * bit) {                                          \
                V a = rows[k], b = rows[k + bit];                                                           \
                rows[k] = select_##V(upper, b, a) + swap_##V(select_##V(upper, a, b), bit);                 \
            }                                                                                               \
        }                                                                                                   \
        return rows[0];                                                                                     \
    }                                                                                                       \
    INLINE void transpose_##V(V *rows) {                                                                    \
        UNROLL for (int bit = 1; bit < W; bit *= 2) {                                                       \
            i32xW upper = (lane_xW() & bit) != 0;                                                           \
            I low = __builtin_convertvector(lane_xW() + (upper & (W - bit)), I), high = low + bit;          \
            UNROLL for (int k = 0; k < W; k++) if (!(k & bit)) {                                            \
                V a = rows[k], b = rows[k + bit];                                                           \
                rows[k] = SHUFFLE_xW(V, a, b, low), rows[k + bit] = SHUFFLE_xW(V, a, b, high);              \
            }                                                                                               \
        }                                                                                                   \
    }
BASICS_xW(f32, f32xW, i32xW)
BASICS_xW(i32, i32xW, i32xW)

/* Whether `start + step * lane` is not negative. Far from zero only the sign of `start` matters. */
INLINE i32xW non_negative_xW(i64 start, i32 step) {
    return lane_xW() * step + (i32)max_index(min_index(start, 1 << 30), -(1 << 30)) >= 0;
}

/* Loads and stores, named for the type in memory. Lanes that are not `on` touch no memory, and load as zero. */

#define KNOWN_ALL_xW(on) (__builtin_constant_p(on) && (on) == ALL_xW)
#define SOME_LANES_xW(name, T, V, get, put)                                                                 \
    OUTLINE V load_some_##name(const T *p, lanes on) { V r = {0}; EACH_LANE(l, on) r[l] = get(p[l]); return r; } \
    OUTLINE void store_some_##name(T *p, V x, lanes on) { EACH_LANE(l, on) p[l] = put(x[l]); }
#define AT_xW(T, p) (*(T(*)[W])(p))

#if HAS_AVX512
#define MASKED_xW(name, T, V, load, store)                                                                  \
    INLINE V load_some_##name(const T *p, lanes on) {                                                       \
        V r;                                                                                                \
        __asm__(load " %1, %0%{%2%}%{z%}" : "=v"(r) : "m"(AT_xW(const T, p)), "Yk"(on));                    \
        return r;                                                                                           \
    }                                                                                                       \
    INLINE void store_some_##name(T *p, V x, lanes on) {                                                    \
        __asm__(store " %1, %0%{%2%}" : "+m"(AT_xW(T, p)) : "v"(x), "Yk"(on));                              \
    }
#else
#define MASKED_xW(name, T, V, load, store) SOME_LANES_xW(name, T, V, , )
#endif

#if HAS_AVX2 && !HAS_AVX512
#define WORDS_xW(name, T, V)                                                                                \
    INLINE V load_some_##name(const T *p, lanes on) {                                                       \
        V r;                                                                                                \
        __asm__("vmaskmovps %1, %2, %0" : "=x"(r) : "m"(AT_xW(const T, p)), "x"(mask_xW(on)));              \
        return r;                                                                                           \
    }                                                                                                       \
    INLINE void store_some_##name(T *p, V x, lanes on) {                                                    \
        __asm__("vmaskmovps %1, %2, %0" : "+m"(AT_xW(T, p)) : "x"(x), "x"(mask_xW(on)));                    \
    }
#else
#define WORDS_xW(name, T, V) MASKED_xW(name, T, V, "vmovups", "vmovups")
#endif
WORDS_xW(f32xW, f32, f32xW)
WORDS_xW(i32xW, i32, i32xW)

#define FULL_WIDTH_xW(T, V)                                                                                 \
    INLINE V load_##V(const T *p, lanes on) { return KNOWN_ALL_xW(on) ? IN_MEMORY_xW(V, p) : load_some_##V(p, on); } \
    INLINE void store_##V(T *p, V x, lanes on) { if (KNOWN_ALL_xW(on)) IN_MEMORY_xW(V, p) = x; else store_some_##V(p, x, on); }
FULL_WIDTH_xW(f32, f32xW)
FULL_WIDTH_xW(i32, i32xW)

/* 64-bit lanes exist only where they fit a register. */
#if 8 * W <= VECTOR_BYTES
BASICS_xW(f64, f64xW, i64xW)
BASICS_xW(i64, i64xW, i64xW)
MASKED_xW(f64xW, f64, f64xW, "vmovupd", "vmovupd")
MASKED_xW(i64xW, i64, i64xW, "vmovupd", "vmovupd")
FULL_WIDTH_xW(f64, f64xW)
FULL_WIDTH_xW(i64, i64xW)

/* p[offsets[l]] for each lane l. The instruction uses up its mask. */
#if HAS_AVX512
#define GATHER_xW(T, V, instruction)                                                                        \
    INLINE V gather_##V(const T *p, i64xW offsets, lanes on) {                                              \
        V r = {0};                                                                                          \
        __asm__(instruction " (%2,%3,%c4), %0%{%1%}"                                                        \
                : "+&v"(r), "+Yk"(on) : "r"(p), "v"(offsets), "i"(sizeof(T)) : "memory");                   \
        return r;                                                                                           \
    }
#else
#define GATHER_xW(T, V, instruction)                                                                        \
    INLINE V gather_##V(const T *p, i64xW offsets, lanes on) {                                              \
        V r = {0};                                                                                          \
        UNROLL for (int l = 0; l < W; l++) if (on >> l & 1) r[l] = p[offsets[l]];                           \
        return r;                                                                                           \
    }
#endif
GATHER_xW(f32, f32xW, "vgatherqps")
GATHER_xW(i32, i32xW, "vpgatherqd")
GATHER_xW(f64, f64xW, "vgatherqpd")
GATHER_xW(i64, i64xW, "vpgatherqq")
#endif

#if HAS_AVX2
#define WIDEN_xW(name, T, widen, p) ({ i32xW r_; __asm__(widen " %1, %0" : "=v"(r_) : "m"(AT_xW(const T, p))); r_; })
#else
#define WIDEN_xW(name, T, widen, p) __builtin_convertvector(IN_MEMORY_xW(name, p), i32xW)
#endif
#if HAS_AVX512
#define SHRINK_xW(name, T, shrink, p, x) __asm__(shrink " %1, %0" : "=m"(AT_xW(T, p)) : "v"(x))
#else
#define SHRINK_xW(name, T, shrink, p, x) IN_MEMORY_xW(name, p) = __builtin_convertvector(__builtin_convertvector(x, i16xW), name)
#endif
#define NARROW_xW(name, T, widen, shrink)                                                                   \
    typedef T name __attribute__((vector_size(sizeof(T) * W)));                                             \
    MASKED_xW(name, T, i32xW, widen, shrink)                                                                \
    INLINE i32xW load_##name(const T *p, lanes on) { return on == ALL_xW ? WIDEN_xW(name, T, widen, p) : load_some_##name(p, on); } \
    INLINE void store_##name(T *p, i32xW x, lanes on) { if (on == ALL_xW) SHRINK_xW(name, T, shrink, p, x); else store_some_##name(p, x, on); }
NARROW_xW(i16xW, i16, "vpmovsxwd", "vpmovdw")
NARROW_xW(u16xW, u16, "vpmovzxwd", "vpmovdw")
NARROW_xW(i8xW, i8, "vpmovsxbd", "vpmovdb")
NARROW_xW(u8xW, u8, "vpmovzxbd", "vpmovdb")

INLINE i32xW load_boolxW(const u8 *p, lanes on) { return load_u8xW(p, on) != 0; }
INLINE void store_boolxW(u8 *p, i32xW x, lanes on) { store_u8xW(p, x & 1, on); }

/* From Ice Lake and Zen 4 on, a permutation of bytes is one operation, where shifting and resizing are two or three. */
#if HAS_AVX512 && defined(__AVX512VBMI__) && W == 16
INLINE f32xW load_bf16xW(const u16 *p, lanes on) {
    f32xW r;
    if (!KNOWN_ALL_xW(on)) return (f32xW)((u32xW)load_u16xW(p, on) << 16);
    __asm__("vpermb %g1, %2, %0%{%3%}%{z%}"
            : "=v"(r) : "v"(IN_MEMORY_xW(u16xW, p)), "v"(lane_xW() * 0x2020000 + 0x1000000), "Yk"(0xccccccccccccccccull));
    return r;
}
INLINE void store_bf16xW(u16 *p, f32xW x, lanes on) {
    if (!KNOWN_ALL_xW(on)) return store_u16xW(p, (i32xW)((u32xW)x >> 16), on);
    __asm__("vpermb %1, %2, %g0" : "=v"(IN_MEMORY_xW(u16xW, p)) : "v"(x), "v"(lane_xW() * 0x8080808 + 0x7060302));
}
#else
INLINE f32xW load_bf16xW(const u16 *p, lanes on) { return (f32xW)((u32xW)load_u16xW(p, on) << 16); }
INLINE void store_bf16xW(u16 *p, f32xW x, lanes on) { store_u16xW(p, (i32xW)((u32xW)x >> 16), on); }
#endif
INLINE f32xW round_bf16xW(f32xW x) {
#if HAS_AVX512
    /* Adds half a unit, except to an even number that is exact or a tie, and cuts. A NaN keeps what `r` starts with. */
    f32xW r = splat_f32xW(NAN);
    lanes number, moves;
    __asm__("vcmpordps %1, %1, %0" : "=Yk"(number) : "v"(x));
    __asm__("vptestmd %2, %1, %0" : "=Yk"(moves) : "v"(x), "v"((i32xW){0} + 0x17fff));
    __asm__("vpaddd %2, %0, %0%{%1%}" : "+v"(x) : "Yk"(moves), "v"((i32xW){0} + 0x8000));
    __asm__("vpandd %3, %2, %0%{%1%}" : "+v"(r) : "Yk"(number), "v"(x), "v"((u32xW){0} + 0xffff0000));
    return r;
#else
    u32xW bits = (u32xW)x;
    return (f32xW)((bits + 0x7fff + (bits >> 16 & 1) | (u32xW)(x != x)) & 0xffff0000);
#endif
}
INLINE void round_and_store_bf16xW(u16 *p, f32xW x, lanes on) {
#if HAS_AVX512 && defined(__AVX512BF16__) && W == 16
    /* The instruction flushes subnormal numbers, so a vector that has one takes the long way. */
    u16 subnormal;
    __asm__("vfpclassps $0x20, %1, %0" : "=k"(subnormal) : "v"(x));
    if (KNOWN_ALL_xW(on) && __builtin_expect(!subnormal, 1)) {
        __asm__("vcvtneps2bf16 %1, %0" : "=v"(IN_MEMORY_xW(u16xW, p)) : "v"(x));
        return;
    }
#endif
    store_bf16xW(p, round_bf16xW(x), on);
}

#if HAS_AVX2
typedef u16 halvesxW __attribute__((vector_size(W < 8 ? 16 : 2 * W)));
INLINE f32xW from_halvesxW(halvesxW x) { f32xW r; __asm__("vcvtph2ps %1, %0" : "=v"(r) : "v"(x)); return r; }
INLINE halvesxW to_halvesxW(f32xW x) { halvesxW r; __asm__("vcvtps2ph $0, %1, %0" : "=v"(r) : "v"(x)); return r; }
SOME_LANES_xW(f16xW, u16, f32xW, get_f16, put_f16)
INLINE f32xW round_f16xW(f32xW x) { return from_halvesxW(to_halvesxW(x)); }
INLINE f32xW load_f16xW(const u16 *p, lanes on) {
    f32xW r;
    if (on != ALL_xW) return load_some_f16xW(p, on);
    __asm__("vcvtph2ps %1, %0" : "=v"(r) : "m"(AT_xW(const u16, p)));
    return r;
}
INLINE void store_f16xW(u16 *p, f32xW x, lanes on) {
    if (on == ALL_xW) __asm__("vcvtps2ph $0, %1, %0" : "=m"(AT_xW(u16, p)) : "v"(x));
    else store_some_f16xW(p, x, on);
}
#else
SOME_LANES_xW(f16xW, u16, f32xW, get_f16, put_f16)
OUTLINE f32xW round_f16xW(f32xW x) { for (int l = 0; l < W; l++) x[l] = round_f16(x[l]); return x; }
INLINE f32xW load_f16xW(const u16 *p, lanes on) { return load_some_f16xW(p, on); }
INLINE void store_f16xW(u16 *p, f32xW x, lanes on) { store_some_f16xW(p, x, on); }
#endif

/* Every so many elements, where `stride` is a small constant. It reads nothing before the first lane that is on, nor
   after the last. */
INLINE f32xW load_every_f32xW(const f32 *p, int stride, lanes on) {
    if (stride == 2 && on == ALL_xW) {
        f32xW a = IN_MEMORY_xW(f32xW, p), b = IN_MEMORY_xW(f32xW, p + W - 1);
        return SHUFFLE_xW(f32xW, a, b, lane_xW() * 2 - (lane_xW() * 2 >= W));
    }
    f32xW r = {0};
    if (!on) return r;
    unsigned long long between = (2ull << (31 - __builtin_clz(on)) * stride) - (1ull << __builtin_ctz(on) * stride);
    UNROLL for (int k = 0; k < stride; k++) {
        f32xW part = load_f32xW(p + k * W, between >> k * W & ALL_xW);
        i32xW at = lane_xW() * stride - k * W;
        r = SHUFFLE_xW(f32xW, r, part, select_i32xW((at >= 0) & (at < W), at + W, lane_xW()));
    }
    return r;
}

/* Every second element, as in interleaved pairs. It stops at the last element that it needs. */
INLINE f32xW load_even_bf16xW(const u16 *p) {
    i32xW pairs = load_i32xW((const i32 *)p, first_xW(W - 1));
    return select_f32xW(lane_xW() < W - 1, (f32xW)(pairs << 16), splat_f32xW(get_bf16(p[2 * W - 2])));
}

#if W == 16
/* The low four bits of each lane. */
INLINE f32xW nibbles_xW(i32xW x) {
    f32xW r;
    __asm__("vpermps %1, %2, %0" : "=v"(r) : "v"(__builtin_convertvector(lane_xW(), f32xW)), "v"(x));
    return r;
}
#endif

#if W == 8
/* Looks up both halves of 16 bytes in a table of bf16 numbers, whose entries 2 * l and 2 * l + 1 are in lane l of `even`
   and `odd`. `to` gets the low halves of the first 8 bytes, their high halves, and then the same for the next 8. */
INLINE void look_up_nibbles_xW(f32xW *to, const void *p, f32xW even, f32xW odd) {
    i32xW entries = (i32xW)((u32xW)even >> 16 | (u32xW)odd & 0xffff0000), low_bytes, high_bytes, bytes;
    i32xW sorting = {0x06040200, 0x0e0c0a08, 0x07050301, 0x0f0d0b09, 0x06040200, 0x0e0c0a08, 0x07050301, 0x0f0d0b09};
    entries = INSTRUCTION_xW("vpshufb", entries, sorting);
    __asm__("vpermq $0x88, %1, %0" : "=v"(low_bytes) : "v"(entries));
    __asm__("vpermq $0xdd, %1, %0" : "=v"(high_bytes) : "v"(entries));

    /* Each byte gets 16 bits, in the order that the interleaving below undoes. A pick of 0x80 gives a zero. */
    u32xW spreading = {0x80018000, 0x80038002, 0x80098008, 0x800b800a, 0x80058004, 0x80078006, 0x800d800c, 0x800f800e};
    __asm__("vbroadcasti128 %1, %0" : "=x"(bytes) : "m"(*(const char(*)[16])p));
    bytes = INSTRUCTION_xW("vpshufb", bytes, spreading);
    i32xW nibbles = (bytes | bytes << 4) & 0x0f0f0f0f;

    i32xW low = INSTRUCTION_xW("vpshufb", low_bytes, nibbles), high = INSTRUCTION_xW("vpshufb", high_bytes, nibbles);
    i32xW first = INSTRUCTION_xW("vpunpcklbw", low, high), next = INSTRUCTION_xW("vpunpckhbw", low, high);
    to[0] = (f32xW)(first << 16), to[1] = (f32xW)(first & -65536);
    to[2] = (f32xW)(next << 16), to[3] = (f32xW)(next & -65536);
}
#endif

/* to[l * pitch + c] = square[c][l] */
OUTLINE void store_transposed_xW(f32 *to, const f32xW *square, i64 pitch) {
    f32xW rows[W];
    UNROLL for (int l = 0; l < W; l++) rows[l] = square[l];
    transpose_f32xW(rows);
    UNROLL for (int l = 0; l < W; l++) store_f32xW(to + l * pitch, rows[l], ALL_xW);
}

/* 2 * W bytes as 16-bit numbers, and the products of such pairs added to each lane. */
typedef i16 pairsxW __attribute__((vector_size(4 * W)));
typedef i8 bytesxW __attribute__((vector_size(2 * W)));
INLINE i32xW load_pairs_xW(const i8 *p) {
#if HAS_AVX2
    i32xW r;
    __asm__("vpmovsxbw %1, %0" : "=v"(r) : "m"(*(const i8(*)[2 * W])p));
    return r;
#else
    return (i32xW)__builtin_convertvector(IN_MEMORY_xW(bytesxW, p), pairsxW);
#endif
}
INLINE i32xW add_pairs_xW(i32xW sums, const i16 *p, i32xW b) {
    i32xW a = IN_MEMORY_xW(i32xW, p);
#if HAS_AVX512 && defined(__AVX512VNNI__)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(b), "vm"(a));
    return sums;
#elif HAS_AVX2
    __asm__("vpmaddwd %2, %1, %0" : "=v"(a) : "v"(b), "vm"(a));
    return sums + a;
#else
    return sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

/* Copies `span` elements of each of W rows, which lie `stride` apart in `p`, to where each row is a lane, and back.
   V is the vector and M its name in memory. A window may reach outside the buffer, where the kernel reads nothing. */
#define PAIRS_xW(V, a, b, picks) SHUFFLE_xW(V, a, b, __builtin_convertvector(picks, __typeof__(a < b)))
#define TRANSPOSE_IN_xW(V, M, copy, p, size, start, stride, span, on)                                            \
    if ((start) >= (size) || (start) + (W - 1) * (stride) + (span) <= 0) {                                  \
    } else if ((on) != ALL_xW || (start) < 0 || (start) + (W - 1) * (stride) + ((stride) == 2 && (span) == 2 ? 2 : max_index(span, W)) > (size)) { \
        for (i64 j = 0; j < (span); j++) for (i64 l = 0, at = (start) + j; l < W; l++, at += (stride))      \
            copy[W * j + l] = (on) >> l & 1 && at >= 0 && at < (size) ? p[at] : 0;                          \
    } else if ((stride) == 2 && (span) == 2) {                                                              \
        V a = load_##M(p + (start), ALL_xW), b = load_##M(p + (start) + W, ALL_xW);                         \
        store_##M(copy, PAIRS_xW(V, a, b, lane_xW() * 2), ALL_xW);                                          \
        store_##M(copy + W, PAIRS_xW(V, a, b, lane_xW() * 2 + 1), ALL_xW);                                  \
    } else for (i64 next = 0; next < (span); next += W) {                                                   \
        i64 j = max_index(min_index(next, (span) - W), 0);                                                  \
        V rows[W];                                                                                          \
        UNROLL for (int l = 0; l < W; l++) rows[l] = load_##M(p + (start) + l * (stride) + j, ALL_xW);      \
        transpose_##V(rows);                                                                                \
        UNROLL for (int k = 0; k < W; k++) if (k < (span)) store_##M(copy + W * (j + k), rows[k], ALL_xW);  \
    }
/* A store may run on into the next rows if those are among the `rows_left` that this thread is still to write. */
#define TRANSPOSE_OUT_xW(V, M, copy, p, rows_left, start, stride, span, on)                                      \
    if ((on) != ALL_xW) {                                                                                   \
        EACH_LANE(l, on) for (i64 j = 0; j < (span); j++) p[(start) + l * (stride) + j] = copy[W * j + l];  \
    } else if ((stride) == 2 && (span) == 2) {                                                              \
        V a = load_##M(copy, ALL_xW), b = load_##M(copy + W, ALL_xW);                                       \
        store_##M(p + (start), PAIRS_xW(V, a, b, (lane_xW() >> 1) + (lane_xW() & 1) * W), ALL_xW);          \
        store_##M(p + (start) + W, PAIRS_xW(V, a, b, (lane_xW() + W >> 1) + (lane_xW() & 1) * W), ALL_xW);  \
    } else for (i64 next = 0; next < (span); next += W) {                                                   \
        i64 j = max_index(min_index(next, (span) - W), 0);                                                  \
        V rows[W];                                                                                          \
        UNROLL for (int k = 0; k < W; k++) rows[k] = k < (span) ? load_##M(copy + W * (j + k), ALL_xW) : (V){0}; \
        transpose_##V(rows);                                                                                \
        if ((span) >= W || ((stride) == (span) && ((rows_left) - W + 1) * (span) >= W)) {                   \
            UNROLL for (int l = 0; l < W; l++) store_##M(p + (start) + l * (stride) + j, rows[l], ALL_xW);  \
        } else {                                                                                            \
            UNROLL for (int l = 0; l < W; l++) store_##M(p + (start) + l * (stride), rows[l], first_xW(span)); \
        }                                                                                                   \
    }
