"""Language modelling: predicting each character from those before it."""
