"""The `kvquant` command. Each subcommand imports torch only when it runs."""
