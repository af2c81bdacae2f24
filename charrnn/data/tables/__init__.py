"""The one reader of tables, for every command and for Python. `table.py` is its entry point."""
