"""The subcommands that look at a prefix or look after it."""
