"""Many runs of an app over a grid of settings. docs/sweeps.md describes the file."""
