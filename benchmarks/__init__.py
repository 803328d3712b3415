"""Times skillcell beside its peers. Run `scripts/benchmark`."""
