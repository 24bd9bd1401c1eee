"""Runs first in each process that the tests start. Collecting garbage would take a tenth of the imports' time."""

import gc

gc.set_threshold(100_000)
