"""From named routes and models to the text of the package."""
