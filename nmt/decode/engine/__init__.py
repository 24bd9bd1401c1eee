"""The decoding engine, which serves `nmt-translate`, `Translator` and validation.

EngineClient.submit -> Scheduler -> Queue -> Engine (one per GPU or CPU core) -> Pool -> search -> candidates
"""
