"""What the tests share: fields, references, and stand-ins for devices."""
