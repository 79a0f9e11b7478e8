"""Fit models to draws, and read what is to be kept. Nothing here knows Dask or the store."""
