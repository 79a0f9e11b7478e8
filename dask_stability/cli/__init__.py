"""The ``dask-stability`` command."""
