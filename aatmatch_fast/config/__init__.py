"""Every setting of a run, validated where it is declared."""
