"""The job's history: the event log, and the report that is a pure function of it."""
