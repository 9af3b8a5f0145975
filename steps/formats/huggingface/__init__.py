"""The configs and weight names of Hugging Face's model families."""
