"""The ways in which nodes find each other. Each fills `RendezvousBackend`."""
