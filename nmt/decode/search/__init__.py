"""How the next tokens are chosen. A search never asks which architecture it has."""
