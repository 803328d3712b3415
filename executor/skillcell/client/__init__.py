"""Snapshots shares and the home, runs a job on the service, applies the changes that come back."""
