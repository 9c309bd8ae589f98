"""Table readers, labels, splitters and the activation store."""
