"""The op sweep: each op alone, in several dtypes, layouts and shapes, beside the better of eager and Inductor."""
