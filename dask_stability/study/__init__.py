"""What a run is: its data, outcome, models and draws, checked and described."""
