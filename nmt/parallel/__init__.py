"""Device selection, child processes, and communication between ranks."""
