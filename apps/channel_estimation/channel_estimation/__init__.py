"""A CNN that estimates OFDM channels from noisy pilots."""
