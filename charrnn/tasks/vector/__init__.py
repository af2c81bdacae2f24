"""What regression and multi-label classification share: a vector of independent outputs."""
