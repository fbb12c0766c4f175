"""`python -m codegen`, which `nox -s regenerate` runs."""

import gc
import signal
import sys

if __name__ == "__main__":
    # A CI runner stops a job with SIGTERM. Treat it as Ctrl-C, so that we clean up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A large document makes millions of objects that stay alive. Look for garbage less often.
    gc.set_threshold(50_000)
    try:
        # Imported here, so that an interrupt during the import also prints no traceback.
        from codegen.cli import main

        sys.exit(main())
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
