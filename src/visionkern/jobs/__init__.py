"""One model over many files: what to read, who predicts, and what is written."""
