"""The data sets that have a name, in the forms that their makers publish."""
