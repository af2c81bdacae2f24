"""Code shared by the tasks that learn from (input, target) examples."""
