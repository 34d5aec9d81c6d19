"""The C back end: explicit SIMD in GCC's and Clang's vector types, with no headers but our own."""
