"""The proof that a routed branch treats its rows independently, and the readers of its ops."""
