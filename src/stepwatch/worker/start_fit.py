"""The script that a rank of `stepwatch fit` runs. As `python -c`, findings would take it for the user's own code."""

import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    # Until training starts there is nothing to save, so Ctrl-C ends a rank without a word.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.path.append(str(Path(__file__).parents[2]))
    from stepwatch.worker.fit import main

    main(sys.argv[1:])
