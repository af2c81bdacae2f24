"""The trained model: its metadata, weights and file."""
