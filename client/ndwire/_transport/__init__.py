"""How the SDK's RPCs reach a server: the carriers, credentials, transfers and the retry policy."""
