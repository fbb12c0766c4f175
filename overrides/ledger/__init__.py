"""Our own memory of what was bought: one state machine above small stores."""
