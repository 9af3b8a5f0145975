"""Token caches, tokenizers and chat templates."""
