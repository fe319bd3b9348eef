"""The report of a step: a page, a trace and a memory snapshot."""
