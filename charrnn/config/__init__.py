"""Setting declarations, the one source of flags, keywords, YAML keys and the command reference."""
