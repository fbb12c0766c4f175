"""The client's own record of what was bought: one state machine above four small stores."""
