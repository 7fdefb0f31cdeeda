"""Remote arrays: their values, the recording of ops on them, and the session that holds them."""
