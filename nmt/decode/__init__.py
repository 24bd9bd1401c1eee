"""Search, and the Translator that feeds it text."""
