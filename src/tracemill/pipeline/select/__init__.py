"""Which traces each view takes, and why it leaves the others out."""
