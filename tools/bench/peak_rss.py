"""Run a command, and write its peak resident memory in KiB to a file: peak_rss.py FILE COMMAND...

Linux starts a child's `ru_maxrss` at its parent's peak, so a benchmark that has imported torch needs this small
process in between. SIGTERM kills the command.
"""

import os
import signal
import sys
from pathlib import Path

report, *command = sys.argv[1:]
try:
    child = os.posix_spawnp(command[0], command, os.environ)
except OSError as error:
    sys.exit(str(error))
signal.signal(signal.SIGTERM, lambda *_: os.kill(child, signal.SIGKILL))
_, status, usage = os.wait4(child, 0)
Path(report).write_text(str(usage.ru_maxrss))
sys.exit(status != 0)
