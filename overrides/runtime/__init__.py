"""What the generated code imports: requests and their encoding, and replies and their models."""
