"""What generated code is written against: calls going out, models coming back."""
