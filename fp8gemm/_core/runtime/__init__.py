"""From a call to its launches: plans, the call cache, copies and the C interface."""
