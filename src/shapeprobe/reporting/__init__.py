"""Figure, table and page primitives that depend on no feature."""
