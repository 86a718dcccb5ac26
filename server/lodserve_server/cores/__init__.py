"""What the machine offers, and which of its cores get a worker."""
