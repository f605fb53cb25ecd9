"""Other libraries' entry points, with their own signatures, as thin translations to `pagefill.attention`."""
