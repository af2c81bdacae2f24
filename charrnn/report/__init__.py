"""The HTML report of `charrnn inspect`. Every figure is computed by the model's own kernels."""
