"""Files that ship with the package: recipes, the paper's scores and our measured tables."""
