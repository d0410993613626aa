"""The command line: a module per group of commands, loaded only when used."""
