"""The tasks that a network can be trained on. `spec.py` defines what each one provides."""
