"""The signals that ask a run to stop."""

import signal

#: Those that this system has. Windows lacks SIGUSR1 and SIGHUP, and only it has SIGBREAK.
STOP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP", "SIGBREAK")
    if hasattr(signal, name)
]
