"""What surrounds any recipe: the plan, supervision, saving and identity."""
