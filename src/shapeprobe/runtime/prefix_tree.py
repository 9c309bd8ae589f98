"""Token sequences packed into one sequence, in which each shared prefix appears once."""


class PrefixTree:
    """A trie whose nodes are in depth-first order. Sequences share the most when they are added in sorted order."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        #: For each row, the node of each of its tokens.
        self.paths: list[list[int]] = []
        self.ids: list[int] = []
        self.depths: list[int] = []
        #: For each node, its last descendant.
        self.last_descendants: list[int] = []

    def __len__(self) -> int:
        return len(self.ids)

    def count_shared_tokens(self, ids: tuple[int, ...]) -> int:
        """Return the length of the common prefix of ``ids`` and the most recently added row."""
        path = self.paths[-1] if self.paths else []
        pairs = enumerate(zip(path, ids, strict=False))
        return next((depth for depth, (node, token) in pairs if self.ids[node] != token), min(len(path), len(ids)))

    def add_row(self, row: int, ids: tuple[int, ...]) -> None:
        shared_count, first = self.count_shared_tokens(ids), len(self.ids)
        self.ids += ids[shared_count:]
        self.depths += range(shared_count, len(ids))
        self.last_descendants += range(first, len(self.ids))
        path = (self.paths[-1][:shared_count] if self.paths else []) + list(range(first, len(self.ids)))
        for node in path:
            self.last_descendants[node] = max(self.last_descendants[node], path[-1])
        self.rows.append(row)
        self.paths.append(path)
