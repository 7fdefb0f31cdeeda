"""The backend that sends work to a Dask cluster, and what runs on that cluster's workers."""
