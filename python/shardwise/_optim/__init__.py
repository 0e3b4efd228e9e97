"""AdamW, Muon and gradient clipping."""
