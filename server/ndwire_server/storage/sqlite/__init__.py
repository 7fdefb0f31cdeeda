"""The database in SQLite, with what guards it against crashes, damage and a full disk."""
