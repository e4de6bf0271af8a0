"""Find the online softmax, and expand it in its fastest form."""
