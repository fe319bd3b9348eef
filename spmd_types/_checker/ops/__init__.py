"""An ordinary op, in order: check, call, plan, fallbacks, writes, results."""
