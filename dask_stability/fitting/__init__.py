"""Draws to recorded values. Nothing here knows Dask or the store."""
