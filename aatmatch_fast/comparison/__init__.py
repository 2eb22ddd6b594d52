"""Methods × settings × seeds on the same splits, gathered into a table and a plot."""
