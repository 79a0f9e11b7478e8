"""A run or a store as the Dataset that users study."""
