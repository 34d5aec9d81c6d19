/* Functions from a vector math library, which vector_math.py declares with these macros and then binds.

   Scalars and short vectors are repeated to fill a register, so a value is the same wherever it is computed. */

typedef f32 f32_register __attribute__((vector_size(VECTOR_BYTES)));
typedef f64 f64_register __attribute__((vector_size(VECTOR_BYTES)));
typedef i32 f32_mask __attribute__((vector_size(VECTOR_BYTES)));
typedef i64 f64_mask __attribute__((vector_size(VECTOR_BYTES)));

#define COUNT(T) (int)(VECTOR_BYTES / sizeof(T))
#define FILLED(T, n, x) ({ T##_register r_; if (n == COUNT(T)) __builtin_memcpy(&r_, &x, sizeof x); else UNROLL for (int l = 0; l < COUNT(T); l++) r_[l] = x[l % n]; r_; })
#define FIRST(V, x) ({ __auto_type all_ = x; V r_; __builtin_memcpy(&r_, &all_, sizeof r_); r_; })
#define PICK(T, mask, a, b) (T##_register)((T##_mask)(mask) & (T##_mask)(a) | ~(T##_mask)(mask) & (T##_mask)(b))

/* libmvec leaves a base that is not positive to scalar code, and those are common. So it gets the base's size. */
#define CALL_pow(T, function, x, y) ({                                                                       \
    T##_register zero = {0}, one = zero + 1, whole = zero + (T)(sizeof(T) == 4 ? 0x1p23 : 0x1p52);          \
    T##_mask sign = (T##_mask)-zero;                                                                        \
    T##_register base = (T##_register)((T##_mask)x & ~sign), count = (T##_register)((T##_mask)y & ~sign);   \
    T##_register r = function(PICK(T, x == 0, one, base), y);                                               \
    r = PICK(T, x == 0, PICK(T, y > 0, zero, PICK(T, y < 0, zero + INFINITY, y + 1)), r);                   \
    /* From `whole` up, the last bit of a number is its ones digit, and from twice that all are even. */    \
    T##_register moved = PICK(T, count < whole, count + whole, count);                                      \
    T##_mask is_whole = (count >= whole) | (moved - whole == count);                                        \
    T##_mask is_odd = is_whole & (count < 2 * whole) & ((T##_mask)moved << 8 * sizeof(T) - 1);              \
    PICK(T, (x < 0) & (base < INFINITY) & ~is_whole, zero + NAN, (T##_mask)r ^ (is_odd & (T##_mask)x)); })
#define CALL_atan2(T, function, x, y) function(x, y)
#define CALL_hypot CALL_atan2
#define CALL_nextafter CALL_atan2

#define IMPORT1(name, T, scalar)                                                                            \
    OUTLINE T##_register name##_by_lane_##T(T##_register x) {                                               \
        for (int l = 0; l < COUNT(T); l++) x[l] = __builtin_##scalar(x[l]);                                 \
        return x;                                                                                           \
    }                                                                                                       \
    T##_register (*refcompiler_##name##_##T)(T##_register) = name##_by_lane_##T;                            \
    INLINE T##_register name##_register_##T(T##_register x) { return refcompiler_##name##_##T(x); }         \
    INLINE T name##_##T(T x) { return name##_register_##T(x - (T##_register){0})[0]; }
#define IMPORT2(name, T, scalar)                                                                            \
    OUTLINE T##_register name##_by_lane_##T(T##_register x, T##_register y) {                               \
        for (int l = 0; l < COUNT(T); l++) x[l] = __builtin_##scalar(x[l], y[l]);                           \
        return x;                                                                                           \
    }                                                                                                       \
    T##_register (*refcompiler_##name##_##T)(T##_register, T##_register) = name##_by_lane_##T;              \
    INLINE T##_register name##_register_##T(T##_register x, T##_register y) { return CALL_##name(T, refcompiler_##name##_##T, x, y); } \
    INLINE T name##_##T(T x, T y) { return name##_register_##T(x - (T##_register){0}, y - (T##_register){0})[0]; }

#define IN_LANES1(name, T, n) \
    INLINE T##x##n name##_##T##x##n(T##x##n a) { return FIRST(T##x##n, name##_register_##T(FILLED(T, n, a))); }
#define IN_LANES2(name, T, n) \
    INLINE T##x##n name##_##T##x##n(T##x##n a, T##x##n b) { return FIRST(T##x##n, name##_register_##T(FILLED(T, n, a), FILLED(T, n, b))); }
