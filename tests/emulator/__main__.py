"""python -m tests.emulator COMMAND...: run a command with the emulated GPU present."""

import os
import sys

from tests.emulator import install

install()
os.execvp(sys.argv[1], sys.argv[1:])
