"""The same executor on the workers of a Dask cluster. Only `--cluster` imports Dask."""
