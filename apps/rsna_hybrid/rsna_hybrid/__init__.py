"""A hybrid quantum-classical classifier of chest X-rays."""
