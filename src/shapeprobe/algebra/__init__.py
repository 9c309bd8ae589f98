"""Vector arithmetic on concepts, with checks that say when it holds."""
