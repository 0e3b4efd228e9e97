"""How a run goes on after it has lost a rank. See docs/recovery.md."""
