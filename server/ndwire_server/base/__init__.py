"""What every layer of the server uses: tensors, run contexts, memory accounts and settings."""
