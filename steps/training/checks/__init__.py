"""Find what would make a run wrong or useless, before it is paid for."""
