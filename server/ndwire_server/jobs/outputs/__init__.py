"""Writes jobs' results to folders of writable mounts, as .safetensors shards with an index.

A unit's results are first stored like any job's. `backlog.py` counts those that wait, and
`writer.py` moves them to the folder: `shard.py` lays them out under the names that `names.py`
gives, and leaves `references.py` in their place. `folder.py` knows a folder's files, and
`registry.py` has the threads, and decides which job may use which folder.
"""
