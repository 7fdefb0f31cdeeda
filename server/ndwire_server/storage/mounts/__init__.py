"""Mounts: folders and S3 prefixes that the operator offers to clients under names.

`store.py` says what each kind must do, and `folder.py` and `s3.py` do it. `paths.py` checks each
path before a store sees it. `mounts.py` finds a tenant's paths and tensors.
"""
