"""Selection, the secure sums and their cost, on NumPy arrays."""
