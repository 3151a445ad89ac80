"""An ordinary Flower project: softmax regression in NumPy, on synthetic data."""
