"""Reading a `Compose`: where it can be split, what each step needs, and how it runs on threads."""
