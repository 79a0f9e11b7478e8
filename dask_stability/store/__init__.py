"""Where predictions are kept: a verified Zarr store, or memory."""
