"""`tcm study`: the paper's claims, tested on any preset and data."""
