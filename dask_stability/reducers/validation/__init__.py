"""The scores and curves to expect on new data."""
