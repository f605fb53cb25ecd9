"""Triton kernels that serve every GPU backend. Importing a module here imports Triton."""
