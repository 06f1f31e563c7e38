"""Vision towers, and the images that they take."""
