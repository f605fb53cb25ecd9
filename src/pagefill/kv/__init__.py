"""The kernels that move K and V, or results: write, gather, transposing V and merge."""
