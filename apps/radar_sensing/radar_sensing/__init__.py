"""A U-Net that finds LTE, NR and radar in spectrograms."""
