"""Arrays to and from messages. Internal, and shared by the SDK and the server."""
