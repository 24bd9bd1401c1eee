"""The parts of `translate_file`: reading its inputs, resuming it, and sharing it between ranks."""
