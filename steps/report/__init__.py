"""One self-contained HTML page for an experiment, drawn from its records and from the files that its steps leave."""
