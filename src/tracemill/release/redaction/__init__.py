"""Finding secrets and personal data in text, and replacing them."""
