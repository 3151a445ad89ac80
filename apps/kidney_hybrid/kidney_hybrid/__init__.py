"""A hybrid quantum-classical classifier of kidney CT slices."""
