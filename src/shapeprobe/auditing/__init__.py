"""``audit`` and ``track``: probing and interventions on one or many checkpoints."""
