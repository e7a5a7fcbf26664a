"""Messages between ranks, apart from the job's own collectives and off its devices."""
