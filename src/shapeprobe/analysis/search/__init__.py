"""The shape search and its verdict. It has no access to test rows."""
