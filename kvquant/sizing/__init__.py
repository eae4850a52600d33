"""The calculator: from a model to an estimate and a deployment. Nothing here needs torch."""
