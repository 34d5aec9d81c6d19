/* Arithmetic on vectors of W lanes. The polynomials are minimax fits; the tests hold each function to its bound. */

#if HAS_AVX2
#define FUSED_xW(suffix, builtin, a, b, c) __asm__("vfmadd213" suffix " %2, %1, %0" : "+v"(a) : "v"(b), "v"(c))
#define ROOT_xW(suffix, builtin, x) __asm__("vsqrt" suffix " %0, %0" : "+v"(x))
#if HAS_AVX512
#define WHOLE_xW(V, suffix, mode, x, otherwise) ({ __asm__("vrndscale" suffix " $" #mode ", %0, %0" : "+v"(x)); x; })
#else
#define WHOLE_xW(V, suffix, mode, x, otherwise) ({ __asm__("vround" suffix " $" #mode ", %0, %0" : "+x"(x)); x; })
#endif
#define LARGER_xW(V, I, name, suffix, test, a, b) ({ V r_; __asm__("v" name suffix " %1, %2, %0" : "=v"(r_) : "v"(a), "v"(b)); (V)((I)r_ | (b != b)); })
#else
#define FUSED_xW(suffix, builtin, a, b, c) UNROLL for (int l = 0; l < W; l++) a[l] = builtin(a[l], b[l], c[l])
#define ROOT_xW(suffix, builtin, x) UNROLL for (int l = 0; l < W; l++) x[l] = builtin(x[l])
#define WHOLE_xW(V, suffix, mode, x, otherwise) (otherwise)
#define LARGER_xW(V, I, name, suffix, test, a, b) ({ I keep_ = (a test b) | (a != a); (V)((keep_ & (I)a) | (~keep_ & (I)b)); })
#endif
/* Polynomials may round their products or not. Without the instruction, a fused one would be a library call. */
#if HAS_AVX2 || defined(__aarch64__)
#define MAD_xW(V, a, b, c) fma_##V(a, b, c)
#else
#define MAD_xW(V, a, b, c) ((a) * (b) + (c))
#endif

#define FLOATING_xW(T, V, I, suffix, f, whole)                                                              \
    INLINE V pick_##V(I mask, V a, V b) { return (V)((mask & (I)a) | (~mask & (I)b)); }                     \
    INLINE V fma_##V(V a, V b, V c) { FUSED_xW(suffix, __builtin_fma##f, a, b, c); return a; }        \
    INLINE V mad_##V(V a, V b, T c) { return MAD_xW(V, a, b, splat_##V(c)); }                               \
    INLINE V add_times_##V(V a, V b, T c) { return MAD_xW(V, b, splat_##V(c), a); }                         \
    INLINE V sqrt_##V(V x) { ROOT_xW(suffix, __builtin_sqrt##f, x); return x; }                             \
    INLINE V abs_##V(V x) { return (V)((I)x & ~(I)splat_##V(-0.0)); }                                       \
    INLINE V copysign_##V(V x, V sign) { return (V)((I)abs_##V(x) | ((I)sign & (I)splat_##V(-0.0))); }      \
    INLINE V max_##V(V a, V b) { return LARGER_xW(V, I, "max", suffix, >=, a, b); }                         \
    INLINE V min_##V(V a, V b) { return LARGER_xW(V, I, "min", suffix, <=, a, b); }                         \
    /* From `whole` up every number is an integer, so adding it rounds. */                                  \
    INLINE V round_##V(V x) { return WHOLE_xW(V, suffix, 8, x, pick_##V(abs_##V(x) < whole, copysign_##V(abs_##V(x) + whole - whole, x), x)); } \
    INLINE V floor_##V(V x) { return WHOLE_xW(V, suffix, 9, x, pick_##V(round_##V(x) > x, round_##V(x) - 1, round_##V(x))); } \
    INLINE V ceil_##V(V x) { return WHOLE_xW(V, suffix, 10, x, -floor_##V(-x)); }                           \
    INLINE V trunc_##V(V x) { return WHOLE_xW(V, suffix, 11, x, copysign_##V(floor_##V(abs_##V(x)), x)); }  \
    OUTLINE V far_fmod_##V(V x, V y, V rest, lanes far) { EACH_LANE(l, far) rest[l] = __builtin_fmod##f(x[l], y[l]); return rest; } \
    /* Exact while the quotient is below `whole`. Rounding may have made that one too large. */             \
    INLINE V fmod_##V(V x, V y) {                                                                           \
        V a = abs_##V(x), b = abs_##V(y), times = trunc_##V(a / b), rest = fma_##V(-times, b, a);           \
        rest = copysign_##V(pick_##V(rest < 0, rest + b, rest), x);                                         \
        lanes far = lanes_xW(__builtin_convertvector((times >= whole) | (b == INFINITY), i32xW));           \
        return __builtin_expect(far, 0) ? far_fmod_##V(x, y, rest, far) : rest;                             \
    }                                                                                                       \
    /* The highest coefficient comes first. */                                                              \
    INLINE V horner_##V(V x, const T *coefficients, int count) {                                            \
        V sum = splat_##V(coefficients[0]);                                                                 \
        UNROLL for (int k = 1; k < count; k++) sum = mad_##V(sum, x, coefficients[k]);                      \
        return sum;                                                                                         \
    }
FLOATING_xW(f32, f32xW, i32xW, "ps", f, 0x1p23f)

#define INTEGER_xW(V)                                                                                       \
    INLINE V max_##V(V a, V b) { return (a & (a > b)) | (b & ~(a > b)); }                                   \
    INLINE V min_##V(V a, V b) { return (a & (a < b)) | (b & ~(a < b)); }                                   \
    INLINE V abs_##V(V x) { return (x ^ (x < 0)) - (x < 0); }
INTEGER_xW(i32xW)

#define POLY_xW(T, x, ...) horner_##T##xW(x, (const T[]){__VA_ARGS__}, sizeof((const T[]){__VA_ARGS__}) / sizeof(T))

/* exp(r) - 1, for |r| up to ln(2) / 2. */
INLINE f32xW small_expm1_f32xW(f32xW r) {
    return MAD_xW(f32xW, r * r, POLY_xW(f32, r, 0.00138824887f, 0.00836669188f, 0.0416672044f, 0.16666542f, 0.49999997f), r);
}
/* exp(r) * 2^n, for a whole n. Two steps reach the subnormal numbers. */
INLINE f32xW scaled_exp_f32xW(f32xW r, f32xW n) {
    f32xW y = small_expm1_f32xW(r) + 1;
#if HAS_AVX512
    __asm__("vscalefps %1, %0, %0" : "+v"(y) : "v"(n));
    return y;
#else
    u32xW whole = (u32xW)(n + 0x1.8p23f) - 0x4b400000, half = (u32xW)((i32xW)whole >> 1);
    return y * (f32xW)(half + 127 << 23) * (f32xW)(whole - half + 127 << 23);
#endif
}
/* Lanes that would underflow skip the arithmetic, which some processors do slowly. Masked softmax has many. */
INLINE f32xW exp_f32xW(f32xW x) {
#if HAS_AVX512
    lanes stays;
    __asm__("vcmpnltps %2, %1, %0" : "=Yk"(stays) : "v"(x), "v"(splat_f32xW(-104)));
    __asm__("vminps %1, %2, %0%{%3%}%{z%}" : "=v"(x) : "v"(x), "v"(splat_f32xW(89)), "Yk"(stays)); /* it keeps a NaN */
#else
    i32xW vanishes = x < -104;
    x = min_f32xW((f32xW)((i32xW)x & ~vanishes), splat_f32xW(89));
#endif
    f32xW n = mad_f32xW(x, splat_f32xW(0x1.715476p0f), 0x1.8p23f) - 0x1.8p23f;
    f32xW r = add_times_f32xW(add_times_f32xW(x, n, -0x1.62e4p-1f), n, -0x1.7f7d1cp-20f);
#if HAS_AVX512
    __asm__("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(r) : "v"(small_expm1_f32xW(r) + 1), "v"(n), "Yk"(stays));
    return r;
#else
    return (f32xW)((i32xW)scaled_exp_f32xW(r, n) & ~vanishes);
#endif
}
INLINE f32xW exp2_f32xW(f32xW x) {
    x = max_f32xW(min_f32xW(x, splat_f32xW(129)), splat_f32xW(-151));
    f32xW n = x + 0x1.8p23f - 0x1.8p23f;
    return scaled_exp_f32xW((x - n) * 0x1.62e43p-1f, n);
}
INLINE f32xW expm1_f32xW(f32xW x) {
    return pick_f32xW(abs_f32xW(x) < 0.3466f, copysign_f32xW(small_expm1_f32xW(x), x), exp_f32xW(x) - 1);
}

/* x = m * 2^e with m near 1. Gives log(m) and sets e. */
INLINE f32xW log_parts_f32xW(f32xW x, f32xW *e) {
    i32xW tiny = x < 0x1p-126f, bits = (i32xW)pick_f32xW(tiny, x * 0x1p23f, x), exponent = bits - 0x3f3504f3 >> 23;
    *e = __builtin_convertvector(exponent - (tiny & 23), f32xW);
    f32xW f = (f32xW)((u32xW)bits - ((u32xW)exponent << 23)) - 1;
    f32xW tail = POLY_xW(f32, f, -0.0763449296f, 0.12761575f, -0.131601825f, 0.142017588f, -0.166233569f, 0.200012267f, -0.250008196f, 0.333333313f, -0.5f);
    return MAD_xW(f32xW, f * f, tail, f);
}
INLINE f32xW log_edges_f32xW(f32xW x, f32xW y) {
    return pick_f32xW((x > 0) & (x < INFINITY), y, pick_f32xW(x == 0, splat_f32xW(-INFINITY), pick_f32xW(x < 0, splat_f32xW(NAN), x)));
}
INLINE f32xW log_f32xW(f32xW x) {
    f32xW e, m = log_parts_f32xW(x, &e);
    return log_edges_f32xW(x, add_times_f32xW(add_times_f32xW(m, e, 0x1.7f7d1cp-20f), e, 0x1.62e4p-1f));
}
INLINE f32xW log2_f32xW(f32xW x) {
    f32xW e, m = log_parts_f32xW(x, &e);
    return log_edges_f32xW(x, add_times_f32xW(e, m, 0x1.715476p0f));
}
/* The second term puts back what rounding 1 + x lost. */
INLINE f32xW log1p_f32xW(f32xW x) {
    f32xW u = x + 1, y = log_f32xW(u);
    return pick_f32xW(u == 1, x, pick_f32xW((u > 0) & (u < INFINITY), y + (x - (u - 1)) / u, y));
}

/* An odd function as x * P(x^2) / Q(x^2), which is -1 or 1 beyond a limit. */
INLINE f32xW saturate_f32xW(f32xW x, f32 limit, f32xW top, f32xW bottom) {
    f32xW size = abs_f32xW(x), y = min_f32xW(size * top / bottom, splat_f32xW(1));
    return copysign_f32xW(pick_f32xW(size > limit, splat_f32xW(1), y), x);
}
INLINE f32xW tanh_f32xW(f32xW x) {
    return saturate_f32xW(x, 9.01f, POLY_xW(f32, x * x, 1.33191058e-08f, 2.05835076e-05f, 0.00349403615f, 0.133797199f, 1),
                          POLY_xW(f32, x * x, 7.76203365e-07f, 0.000328309543f, 0.0258710794f, 0.467130333f, 1));
}
INLINE f32xW erf_f32xW(f32xW x) {
    return saturate_f32xW(x, 3.92f, POLY_xW(f32, x * x, 2.05008678e-06f, 0.000284883543f, 0.00376564148f, 0.0527487993f, 0.190406993f, 1.12837911f),
                          POLY_xW(f32, x * x, 3.80917554e-05f, 0.00116254191f, 0.0149692651f, 0.114109337f, 0.502076566f, 1));
}

OUTLINE f32xW far_wave_f32xW(f32xW x, f32xW y, lanes far, i32 quarters) {
    EACH_LANE(l, far) y[l] = quarters ? __builtin_cosf(x[l]) : __builtin_sinf(x[l]);
    return y;
}
/* sin(x + quarters * pi / 2). pi / 2 comes in pieces short enough that their multiples are exact. */
INLINE f32xW wave_f32xW(f32xW x, i32 quarters) {
    f32xW shifted = mad_f32xW(x, splat_f32xW(0x1.45f306p-1f), 0x1.8p23f), n = shifted - 0x1.8p23f;
    f32xW r = add_times_f32xW(add_times_f32xW(add_times_f32xW(add_times_f32xW(x, n, -0x1.92p0f), n, -0x1.fb4p-12f), n, -0x1.444p-24f), n, -0x1.68c234p-39f);
    f32xW z = r * r, sine = copysign_f32xW(MAD_xW(f32xW, r * z, POLY_xW(f32, z, -0.000195087414f, 0.0083321128f, -0.166666538f), r), r);
    f32xW cosine = POLY_xW(f32, z, 2.44256807e-05f, -0.00138872513f, 0.0416666456f, -0.5f, 1);
    u32xW turn = (u32xW)shifted + quarters;
    f32xW y = (f32xW)((u32xW)pick_f32xW((turn & 1) != 0, cosine, sine) ^ (turn & 2) << 30);
    lanes far = lanes_xW(abs_f32xW(x) > 8192);
    return __builtin_expect(far, 0) ? far_wave_f32xW(x, y, far, quarters) : y;
}
INLINE f32xW sin_f32xW(f32xW x) { return wave_f32xW(x, 0); }
INLINE f32xW cos_f32xW(f32xW x) { return wave_f32xW(x, 1); }

#if 8 * W <= VECTOR_BYTES
FLOATING_xW(f64, f64xW, i64xW, "pd", , 0x1p52)
INTEGER_xW(i64xW)
INLINE f64xW exp_f64xW(f64xW x) {
    x = max_f64xW(min_f64xW(x, splat_f64xW(710)), splat_f64xW(-746));
    f64xW shifted = mad_f64xW(x, splat_f64xW(0x1.71547652b82fep0), 0x1.8p52), n = shifted - 0x1.8p52;
    f64xW r = add_times_f64xW(add_times_f64xW(x, n, -0x1.62e42fee00000p-1), n, -0x1.a39ef35793c76p-33);
    f64xW series = POLY_xW(f64, r, 1 / 6227020800., 1 / 479001600., 1 / 39916800., 1 / 3628800., 1 / 362880., 1 / 40320., 1 / 5040., 1 / 720., 1 / 120., 1 / 24., 1 / 6., 0.5);
    i64xW whole = ((i64xW)shifted & 0xfff ^ 0x800) - 0x800, half = whole >> 1;
    return (MAD_xW(f64xW, r * r, series, r) + 1) * (f64xW)((half + 1023 & 0x7ff) << 52) * (f64xW)((whole - half + 1023 & 0x7ff) << 52);
}
#endif
