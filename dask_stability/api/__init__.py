"""What users call. Each entry point checks its arguments, plans a run, and labels the result."""
