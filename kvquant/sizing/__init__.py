"""From a model's config to its architecture, an estimate and a deployment. Nothing here needs torch."""
