"""The subcommands that check a machine or a cluster, and start a run on one."""
