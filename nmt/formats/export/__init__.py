"""Writing a model for another library: transformers or CTranslate2."""
