"""Array functions that hold no weights, each in the form that suits the platform."""
