"""From examples as a source holds them to `Splits`: the steps that the readers share."""
