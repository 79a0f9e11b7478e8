"""An ensemble's risk at every size."""
