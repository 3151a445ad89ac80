"""Speed comparisons. Each module has `run()`, which yields `harness.Row`s."""
