"""Weights as the tensors of a Hugging Face model, in both directions."""
