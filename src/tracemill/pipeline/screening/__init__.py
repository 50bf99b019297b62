"""Find the traces that repeat another or that overlap a benchmark."""
